"""Training with quantized weights and optimizers. The libraries are slow to import."""

import bitsandbytes as bnb
import torch
from torch import nn
from torchao import float8, optim, quantization
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization import to_nf4
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

import traincore
from support.recording import Sink


class NF4Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(to_nf4(torch.randn(64, 64) / 8, 16, 16), requires_grad=False)

    def forward(self, x):
        return linear_nf4(x, self.weight)


def by_torchao(config):
    quantization.quantize_(base := nn.Sequential(nn.Linear(64, 64)), config)
    return base


def float8_training():
    config = float8.Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    return float8.convert_to_float8_training(nn.Sequential(nn.Linear(64, 64)), config=config)


BASES = {
    "float": lambda: nn.Linear(64, 64),
    "bfloat16": lambda: nn.Linear(64, 64).bfloat16(),
    "bnb nf4": lambda: bnb.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu"),
    "bnb fp4": lambda: bnb.nn.Linear4bit(64, 64, compress_statistics=False).to("cpu"),
    "bnb int8": lambda: bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu"),
    "ao nf4": NF4Linear,
    "ao int8": lambda: by_torchao(quantization.Int8WeightOnlyConfig()),
    "ao int8 dynamic": lambda: by_torchao(quantization.Int8DynamicActivationInt8WeightConfig()),
    "ao intx": lambda: by_torchao(quantization.IntxWeightOnlyConfig(torch.int4)),
    "ao float8": lambda: by_torchao(quantization.Float8WeightOnlyConfig()),
    "ao int8 training": lambda: by_torchao(int8_weight_only_quantized_training()),
    "ao float8 training": float8_training,
}
OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "ao adam": optim._AdamW,
    "ao 8 bits": optim.AdamW8bit,
    "ao 4 bits": optim.AdamW4bit,
    "ao float8": optim.AdamWFp8,
    "bnb 8 bits": bnb.optim.AdamW8bit,
}


def build(base, optimizer, seed=0):
    torch.compiler.set_stance("force_eager")  # torchao compiles its optimizers
    torch.manual_seed(seed)
    model = nn.Sequential(BASES[base](), nn.Dropout(0.1), nn.Linear(64, 64))
    if base == "bfloat16":
        model.bfloat16()
    trained = [each for each in model.parameters() if each.requires_grad]
    return {"model": model, "optimizer": OPTIMIZERS[optimizer](trained, 0.01)}


def output(model, step=0):
    x = torch.linspace(-1, step + 1, 1024).reshape(16, 64).sin()
    return model(x.to(model[2].weight.dtype)).float()


def train(folder, state, die_at=None, plugins=()):
    """The script loops over epochs itself, so a resume copies the state and rolls it back."""
    model, optimizer, sink = state["model"], state["optimizer"], Sink()
    plugins = [{"checkpoint": {"every_steps": 2}}, sink, *plugins]
    with traincore.Run(folder, state=state, plugins=plugins) as run:
        for _ in range(2):
            with torch.no_grad():
                output(model)
            for step in run.train(range(4)):
                if run.step == die_at:
                    raise InterruptedError
                output(model, step).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    return sink


def resumed_and_unbroken(folder, base, optimizer):
    """The outputs of an unbroken run, a resumed one and a loaded one, and the resume's verdict."""
    train(folder / "unbroken", unbroken := build(base, optimizer))
    try:
        train(folder / "resumed", build(base, optimizer), die_at=8)
    except InterruptedError:
        # With another seed, every value must come from the checkpoint.
        sink = train(folder / "resumed", resumed := build(base, optimizer, seed=1))
    traincore.load(folder / "resumed", loaded := build(base, optimizer, seed=2))
    outputs = [output(each["model"].eval()).tolist() for each in (unbroken, resumed, loaded)]
    checks = [each for each in sink.events if isinstance(each, traincore.ResumeChecked)]
    return outputs, [each.result for each in checks]


def trained(folder, base):
    train(folder, state := build(base, "adam"))
    return output(state["model"].eval()).tolist()


def output_of_exported(path, base):
    model = build(base, "adam", seed=1)["model"]
    model.load_state_dict(torch.load(path, weights_only=True))
    return output(model.eval()).tolist()
