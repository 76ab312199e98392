"""Small jobs for the Hugging Face Trainer, which run with the stock class and with ours."""

import math
import os
import random
import signal
from contextlib import suppress

import numpy as np
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import Dataset, IterableDataset
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_callback import ExportableState

import traincore_transformers
from support.examples import run_example
from support.overlap import with_and_without_overlap
from traincore import ConfigError

VOCABULARY = 16
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,  # 18 samples make 9 batches, so 5 steps with a short last
    "num_train_epochs": 3,
    "learning_rate": 0.01,
    "logging_steps": 4,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "save_steps": 3,
    "report_to": "none",
    "use_cpu": True,
}


class Tokens(Dataset):
    """Each sample is augmented with a draw from each global generator."""

    def __init__(self, count):
        seeded = torch.Generator().manual_seed(count)
        self.rows = torch.randint(VOCABULARY, (count, 6), generator=seeded)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].clone()
        row[0], row[1] = random.randrange(VOCABULARY), np.random.randint(VOCABULARY)
        row[2] = torch.randint(VOCABULARY, ())
        return {"input_ids": row, "labels": row}


class Stream(IterableDataset):
    """It has no length, and augments with a generator that each pass seeds from the global one."""

    def __init__(self, count):
        self.rows = Tokens(count).rows

    def __iter__(self):
        shifts = random.Random(random.random())
        for row in self.rows:
            row = (row + shifts.randrange(VOCABULARY)) % VOCABULARY
            yield {"input_ids": row, "labels": row}


class Disturbing(TrainerCallback, ExportableState):
    """Draws at each event, and changes the weights by a count that a resume must restore."""

    def on_train_begin(self, *args, **kwargs):
        self.epochs = 0
        torch.rand(1)

    def on_epoch_begin(self, *args, model, **kwargs):
        self.epochs += 1
        parameter = next(each for each in model.parameters() if each.requires_grad)
        parameter.data += self.epochs * torch.rand(()) / 100

    def on_epoch_end(self, *args, **kwargs):
        torch.rand(1)

    def state(self):
        return {"args": {}, "attributes": {"epochs": getattr(self, "epochs", 0)}}


class At(TrainerCallback):
    """Sends a signal, or sets a flag of `TrainerControl`, at one event of one step."""

    def __init__(self, event, step, action=signal.SIGKILL):
        self.trainer = None

        def act(args, state, control, **kwargs):
            if state.global_step != step:
                return
            if isinstance(action, str):
                setattr(control, action, True)
            else:
                self.trainer.traincore_run.checkpoints()  # so that the test knows what is saved
                os.kill(os.getpid(), action)

        setattr(self, event, act)


def make_trainer(
    folder,
    *,
    stock=False,
    model="gpt",
    stream=False,
    patience=None,
    flag=(),
    at=(),
    traincore=None,
    kind=None,
    **arguments,
):
    """`flag` and `at` are arguments of `At`. The last keywords are training arguments."""
    transformers.set_seed(0)
    module = transformers if stock else traincore_transformers
    usual, make_arguments = module.Trainer, TrainingArguments
    if model == "t5":
        usual, make_arguments = module.Seq2SeqTrainer, Seq2SeqTrainingArguments
    events = [At(*each) for each in (flag, at) if each]
    trainer = (kind or usual)(
        model=make_model(model),
        args=make_arguments(str(folder), **ARGUMENTS | arguments),
        train_dataset=Stream(18) if stream else Tokens(18),
        eval_dataset=Tokens(4),
        callbacks=[Disturbing(), *events, *([EarlyStoppingCallback(patience)] if patience else [])],
        **({} if stock else {"traincore": traincore}),
    )
    for each in events:
        each.trainer = trainer
    return trainer


def train(folder, **job):
    """The weights, the Trainer's own logs less their timings, and the mean loss."""
    trainer = make_trainer(folder, **job)
    output = trainer.train()
    logs = [
        {k: v for k, v in entry.items() if not k.endswith(("runtime", "second", "time"))}
        for entry in trainer.state.log_history
    ]
    return {"weights": weights(trainer.model), "logs": logs, "loss": output.training_loss}


def train_on_rank(folder, rank, meeting_place, **job):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in ranks.items()})
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=2)
    result = train(folder, ddp_backend="gloo", **job)
    dist.destroy_process_group()
    return result


def train_subclass(folder, stock=False, **job):
    bases = (Weighted,) if stock else (traincore_transformers.TraincoreMixin, Weighted)
    return train(folder, stock=stock, kind=type("Subclass", bases, {}), **job)


def train_and_reload(folder, **job):
    """The weights after training, and those that `from_pretrained` finds after `save_model`."""
    trainer = make_trainer(folder, **job)
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
    if job.get("model") == "lora":
        transformers.set_seed(0)
        reloaded = PeftModel.from_pretrained(make_model("gpt"), folder)
    else:
        reloaded = GPT2LMHeadModel.from_pretrained(folder)
    return weights(trainer.model), weights(reloaded)


def train_with_other_evaluations(folder, **job):
    trainer = make_trainer(folder, metric_for_best_model="long_loss", **job)
    trainer.eval_dataset = {"short": Tokens(2), "long": Tokens(20)}

    class Evaluating(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                for prefix in ("test", "train"):
                    trainer.evaluate(Tokens(2), metric_key_prefix=prefix)
                trainer.log({"eval_own": 1.0})

    trainer.add_callback(Evaluating)
    trainer.train()


def train_twice(folder, **job):
    """As in a notebook: Ctrl-C, and then `train` again on the same objects."""
    trainer = make_trainer(folder, at=("on_step_end", 7, signal.SIGINT), **job)
    with suppress(KeyboardInterrupt):
        trainer.train()
    stopped_at = trainer.state.global_step
    trainer.train()
    return stopped_at, weights(trainer.model)


def run_lora_example(*arguments, stock=False, kill_at=None):
    if stock:
        traincore_transformers.Trainer = lambda traincore, **rest: transformers.Trainer(**rest)
    elif kill_at:
        train = traincore_transformers.Trainer.train

        def train_until_killed(trainer):
            trainer.add_callback(killer := At("on_step_end", kill_at))
            killer.trainer = trainer
            train(trainer)

        traincore_transformers.Trainer.train = train_until_killed
    run_example("lora_trainer.py", *arguments)


def errors_of(folder, statements):
    """For each statement, run on a new trainer: the `ConfigError` that it raises, or None."""
    errors = []
    for statement in statements:
        trainer = make_trainer(folder, max_steps=1)
        try:
            exec(statement, {**globals(), "trainer": trainer, "folder": folder})
        except ConfigError as error:
            errors.append(str(error))
        else:
            errors.append(None)
    return errors


class Weighted(transformers.Trainer):
    """As TRL's trainers do, it has its own loss, adds to the logs, and extends the saving."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (2 * outputs.loss, outputs) if return_outputs else 2 * outputs.loss

    def log(self, logs, start_time=None):
        extra = {"perplexity": math.exp(logs["loss"]), "note": "text"} if "loss" in logs else {}
        super().log(logs | extra, start_time)

    def evaluate(self, *args, **kwargs):
        metrics = super().evaluate(*args, **kwargs)
        return metrics | {"eval_gain": -metrics["eval_loss"]}


def make_model(kind):
    if kind == "t5":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
        return T5ForConditionalGeneration(config)
    sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)
    model = GPT2LMHeadModel(config)
    if kind == "lora":
        lora = LoraConfig(r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
        return get_peft_model(model, lora)
    return model


def weights(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def train_with_overlap(folder):
    def train_with(folder, options):
        train(folder, num_train_epochs=2, traincore={"plugins": {"checkpoint": options}})

    return with_and_without_overlap(folder, train_with)
