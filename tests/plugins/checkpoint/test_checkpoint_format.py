"""What can be stored comes back equal, and what is damaged is noticed."""

import collections
import json
import random
import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from torch import nn, optim
from torch.optim import lr_scheduler

import traincore
from traincore import CheckpointError, DamagedCheckpointError, Run, StateError
from traincore_checkpoint import _contents, _manifest, _reading
from traincore_checkpoint._decoding import Decoder
from traincore_checkpoint._mapped_files import MappedFiles


def save(folder, state, **options):
    with Run(folder, state=state, plugins={"checkpoint": options}) as run:
        list(run.train([0]))
    return run.checkpoints()[-1].path


def resume(folder, state):
    with Run(folder, state=state, plugins=["checkpoint"], resume="must"):
        return state


def spelt(value):
    """A value with all its types and bits spelt out, for comparison."""
    if isinstance(value, torch.Tensor):
        dense = (
            value.detach()
            .to_dense()
            .resolve_conj()
            .flatten()
            .clone(memory_format=torch.contiguous_format)
        )
        bits = (
            dense.as_strided(dense.shape, (1,)).view(torch.uint8).tolist() if dense.numel() else []
        )
        return type(value), value.dtype, value.shape, value.layout, value.requires_grad, bits
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        factory = getattr(value, "default_factory", None)
        return type(value), factory, [(spelt(k), spelt(v)) for k, v in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), list(map(spelt, value))
    return type(value), value if isinstance(value, set | frozenset | int) else repr(value)


DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.float8_e5m2fnuz, torch.complex64, torch.complex128, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16),
]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = (torch.rand(shape, generator=generator) * 9).to(draw(st.sampled_from(DTYPES)))
    return tensor.mT if len(shape) > 1 and draw(st.booleans()) else tensor


keys = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
array_types = numpy_strategies.scalar_dtypes() | numpy_strategies.unicode_string_dtypes()
leaves = st.one_of(
    keys,
    st.floats(),
    st.complex_numbers(),
    st.frozensets(keys),
    tensors(),
    numpy_strategies.arrays(array_types, numpy_strategies.array_shapes(min_dims=0, min_side=0)),
    numpy_strategies.from_dtype(np.dtype("float32")),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(lambda items: collections.deque(items, 5)),
        st.dictionaries(keys | st.tuples(keys), inner),
        st.dictionaries(keys, inner, dict_class=collections.OrderedDict),
    ),
    max_leaves=12,
)


@settings(max_examples=60)
@given(st.dictionaries(keys, trees, min_size=2), st.booleans())
def test_any_tree_comes_back_equal_and_of_the_same_type(tmp_path_factory, tree, background):
    folder = tmp_path_factory.mktemp("run")
    save(folder, {"tree": tree}, background=background)
    assert spelt(resume(folder, {"tree": {"stale": 1}})["tree"]) == spelt(tree)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("background", [True, False])
def test_rarer_types(background, tmp_path):
    tree = {
        "types": [
            torch.float16,
            torch.device("cuda:1"),
            torch.Size([2]),
            Path("a/b"),
            range(1, 9, 2),
        ],
        "containers": [collections.Counter([1, 1]), collections.defaultdict(list, a=[1]), {1, 2}],
        "others": [
            Namespace(lr=0.1),
            bytearray(b"x"),
            10**5000,
            np.str_("é"),
            np.zeros(2, "i2,f4"),
        ],
        "sparse": [
            torch.eye(3).to_sparse(),
            torch.eye(3).to_sparse_csr(),
            torch.eye(2).to_sparse_csc(),
        ],
        "learnt": [nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)],
        "views": [torch.tensor([1j]).conj(), torch.arange(3).expand(2, 3), torch.arange(9)[::3]],
        "__metadata__": torch.ones(1),
        "large": torch.arange(300_001.0),
    }
    save(tmp_path, {"tree": tree}, background=background)
    assert spelt(resume(tmp_path, {"tree": {}})["tree"]) == spelt(tree)


OPTIMIZERS = [
    *(optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.Adamax, optim.ASGD),
    *(optim.LBFGS, optim.Muon, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
    lambda parameters: optim.AdamW(parameters, amsgrad=True, fused=True),
]
SCHEDULERS = [
    lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    lambda o: lr_scheduler.MultiStepLR(o, [2, 4]),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, 9),
    lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [4]
    ),
    lambda o: optim.swa_utils.SWALR(o, 0.01),
]


@pytest.mark.parametrize(
    ("make_optimizer", "make_scheduler"),
    [(make, SCHEDULERS[1]) for make in OPTIMIZERS]
    + [(lambda parameters: optim.SGD(parameters, 0.1, 0.9), make) for make in SCHEDULERS],
)
def test_torchs_optimizers_and_schedulers_go_on_exactly(make_optimizer, make_scheduler, tmp_path):
    def train(folder, max_steps):
        torch.manual_seed(0)
        model, scaler = nn.Linear(4, 3, bias=False), torch.amp.GradScaler("cpu", growth_interval=2)
        scheduler = make_scheduler(optimizer := make_optimizer(model.parameters()))
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
        with Run(folder, state=state, plugins=["checkpoint"], max_steps=max_steps) as run:
            for x in run.train(list(torch.randn(6, 5, 4))):

                def closure(x=x):
                    optimizer.zero_grad()
                    (loss := (model(x) - 1).square().mean()).backward()
                    return loss

                optimizer.step(closure)
                scheduler.step(*[1.0][: isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)])
                scaler.scale(torch.ones(()))
        return spelt({name: thing.state_dict() for name, thing in state.items()})

    train(tmp_path / "resumed", 3)
    assert train(tmp_path / "resumed", None) == train(tmp_path / "unbroken", None)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.module = nn.BatchNorm1d(3)  # a name that wrappers use too


def test_the_library_opens_the_model_with_its_bare_keys(tmp_path):
    model = Tied()
    checkpoint = save(tmp_path, {"model": nn.DataParallel(model)})
    weights = safetensors.torch.load_file(checkpoint / "model.safetensors")
    assert spelt(dict(sorted(weights.items()))) == spelt(dict(sorted(model.state_dict().items())))
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["step"], manifest["epoch"]) == (1, 1, 0)
    assert {name: file["size"] for name, file in manifest["files"].items()} == {
        file.name: file.stat().st_size for file in checkpoint.glob("*.safetensors")
    }


def compile_inside(model):
    model.module = torch.compile(model.module)
    return model


@pytest.mark.parametrize(
    "wrap",
    [nn.DataParallel, torch.compile, compile_inside, lambda m: torch.compile(nn.DataParallel(m))],
)
def test_wrapped_and_bare_models_load_in_either_direction(wrap, tmp_path):
    for folder, wrap_saved, wrap_loaded in [("a", wrap, lambda m: m), ("b", lambda m: m, wrap)]:
        saved, loaded = Tied(), Tied()
        saved.module.running_mean += 1
        save(tmp_path / folder, {"model": wrap_saved(saved)})
        resume(tmp_path / folder, {"model": wrap_loaded(loaded)})
        assert spelt([*loaded.state_dict().values()]) == spelt([*saved.state_dict().values()])
        assert loaded.head.weight is loaded.embed.weight


def test_lazy_modules_and_channels_last(tmp_path):
    def train(max_steps):
        model = nn.Sequential(
            nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last), nn.LazyLinear(1)
        )
        optimizer = optim.Adam(model.parameters())
        with Run(
            tmp_path,
            state={"m": model, "o": optimizer},
            plugins=["checkpoint"],
            max_steps=max_steps,
        ) as run:
            for _ in run.train("ab"):
                model(torch.ones(1, 3, 3, 3)).sum().backward()
                optimizer.step()
        return optimizer.state[model[0].weight]["exp_avg"].stride(), model[1].weight.shape

    assert train(1) == train(2) == ((12, 1, 6, 3), (1, 2))


def test_shared_tensors_are_still_shared(tmp_path):
    model, whole = nn.Linear(2, 2), torch.arange(6.0)
    tree = {"whole": whole, "again": [whole], "part": whole[1::2], "weight": model.weight.data}
    save(tmp_path, {"tree": tree, "model": model})
    state = resume(tmp_path, {"tree": {}, "model": nn.Linear(2, 2)})
    tree = state["tree"]
    tree["whole"] += 10
    assert tree["again"][0] is tree["whole"]
    assert tree["part"].tolist() == [11, 13, 15]
    assert tree["weight"].data_ptr() == state["model"].weight.data_ptr()


def test_a_dict_is_restored_in_place_without_writing_through_to_others(tmp_path):
    model = nn.Linear(1, 1)
    best = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    saved = {"best": best, "a": torch.ones(1), "b": torch.zeros(1), "list": [1], "empty": []}
    save(tmp_path, {"model": model, "tree": saved})
    fresh, one_tensor, one_list = nn.Linear(1, 1), torch.zeros(1), []
    live = {
        "best": fresh.state_dict(),
        "a": one_tensor,
        "b": one_tensor,
        "list": one_list,
        "empty": one_list,
    }
    resume(tmp_path, {"model": fresh, "tree": live})
    assert spelt(live) == spelt(saved)
    assert (one_tensor.item(), one_list, fresh.weight) == (1, [1], model.weight)


def test_every_kind_of_generator(tmp_path):
    def generators():
        return {
            "torch": torch.Generator().manual_seed(1),
            "python": random.Random(1),
            "numpy": np.random.default_rng(1),
            "philox": np.random.Generator(np.random.Philox(1)),
            "legacy": np.random.RandomState(1),
        }

    def draw(state):
        others = [generator.random() for name, generator in state.items() if name != "torch"]
        return torch.rand((), generator=state["torch"]).item(), others

    first = draw(state := generators())
    save(tmp_path, state)
    assert draw(resume(tmp_path, generators())) == draw(state) != first


def test_no_name_becomes_a_path(tmp_path):
    state = {
        name: {"name": name} for name in ("../up", "a/b", "Model", "model", "é", "x" * 300, ".")
    }
    checkpoint = save(tmp_path / "run", state, monitor="val/f1/macro")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert (
        len({path.name.lower() for path in checkpoint.iterdir() if path.is_file()})
        == len(state) + 2
    )
    assert resume(tmp_path / "run", {name: {} for name in state}) == state


def loop_inside():
    (items := []).append(items)
    return items


@pytest.mark.parametrize(
    "value",
    [
        print,
        collections.defaultdict(lambda: 0),
        np.array([None]),
        torch.ones(1, device="meta"),
        loop_inside(),
    ],
    ids=["function", "factory", "objects", "meta", "cycle"],
)
def test_what_cannot_be_stored_is_refused_by_key_at_the_start_or_at_the_save(value, tmp_path):
    message = r"state\['d'\]\['bad'\].* cannot be stored"
    with pytest.raises(StateError, match=message):
        save(tmp_path / "early", {"d": {"bad": value}})
    assert not (tmp_path / "early").exists()
    late = Run(tmp_path / "late", state={"d": (table := {})}, plugins=["checkpoint"])
    with pytest.raises(StateError, match=message), late as run:
        [table.update(bad=value) for _ in run.train([0])]


def test_a_flipped_bit_anywhere_is_noticed(tmp_path):
    checkpoint, chance = save(tmp_path, {"model": nn.Linear(2, 2)}), random.Random(0)
    for file in sorted(checkpoint.iterdir()):
        data = file.read_bytes()
        for at in [0, len(data) - 1, *(chance.randrange(len(data)) for _ in range(100))]:
            flipped = bytearray(data)
            flipped[at] ^= 1 << chance.randrange(7)
            file.write_bytes(flipped)
            with pytest.raises(CheckpointError, match=file.name):
                _reading.verify(checkpoint)
        file.write_bytes(data)


def test_a_checkpoint_still_loads_when_copied_elsewhere(tmp_path):
    shutil.copytree(save(tmp_path / "run", {"d": {"a": 1}}), tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    assert traincore.load(tmp_path / "copy").state == {"d": {"a": 1}}


@pytest.mark.parametrize("name", ["../outside", "/etc/hostname", "..", "a/../../b", ""])
def test_no_path_in_a_manifest_leads_outside(name, tmp_path):
    manifest = _reading.read_manifest(checkpoint := save(tmp_path, {}))
    forged = replace(manifest, files={name: _manifest.FileChecksum(0, ""), **manifest.files})
    (checkpoint / "manifest.json").write_bytes(forged.to_bytes())
    with pytest.raises(DamagedCheckpointError, match="not in its folder"):
        traincore.load(checkpoint)


@pytest.mark.parametrize("data", [b"[" * 100_000, b" " * (17 << 20), b"null"], ids=len)
def test_a_manifest_past_the_limits_is_refused(data):
    with pytest.raises(DamagedCheckpointError):
        _manifest.parse_manifest(data, "manifest")


def test_hparams_as_deep_as_a_run_takes_load_and_a_deeper_manifest_is_refused(tmp_path):
    def nested(depth):
        return {"a": nested(depth - 1)} if depth else 0

    with Run(tmp_path, hparams=nested(32), plugins=["checkpoint"]) as run:
        list(run.train([0]))
    assert traincore.load(tmp_path).hparams == nested(32)
    forged = replace(_reading.read_manifest(run.outcome.checkpoint.path), hparams=nested(64))
    with pytest.raises(DamagedCheckpointError, match="nests deeper than 64"):
        _manifest.parse_manifest(forged.to_bytes(), "manifest")
    newer = forged.to_bytes().replace(b'"format_version": 1', b'"format_version": 3')
    with pytest.raises(CheckpointError, match=r"format version 3.*Upgrade"):
        _manifest.parse_manifest(newer, "manifest")


def test_a_feature_makes_format_2_and_an_unknown_one_is_refused_by_name(tmp_path):
    manifest = _reading.read_manifest(checkpoint := save(tmp_path, {}))
    assert "features" not in json.loads(manifest.to_bytes())
    data = replace(manifest, features=frozenset({"of-the-future"})).to_bytes()
    assert json.loads(data)["format_version"] == 2
    (checkpoint / "manifest.json").write_bytes(data)
    with pytest.raises(CheckpointError, match=r"needs of-the-future.*Upgrade") as refusal:
        resume(tmp_path, {})
    assert not isinstance(refusal.value, DamagedCheckpointError)
    assert checkpoint.exists()


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)


def test_any_field_of_a_manifest_with_a_right_checksum_gives_only_our_errors(tmp_path):
    checkpoint = save(tmp_path, {"d": {"a": 1}})
    fields = json.loads((checkpoint / "manifest.json").read_text())
    del fields["checksum"]
    refused = []

    @settings(max_examples=150)
    @given(st.sampled_from(sorted(fields)), json_values)
    def check(name, value):
        forged = fields | {name: value}
        forged["checksum"] = _manifest._checksum(forged)
        (checkpoint / "manifest.json").write_text(json.dumps(forged))
        try:
            traincore.load(tmp_path)
        except traincore.TraincoreError:
            refused.append(name)

    check()
    assert {"files", "state", "step", "policy"} <= set(refused)


def test_a_forged_tree_gives_a_value_or_our_own_error(tmp_path):
    whole = torch.arange(6.0)
    state = {
        "a": [whole, whole[::2], np.ones(2), torch.eye(2).to_sparse()],
        3: (b"x", {1}, range(2)),
    }
    file = save(tmp_path, {"d": state}) / "d.safetensors"
    with safetensors.safe_open(file, "pt") as opened:
        text = opened.metadata()["traincore.tree"]
    tensors, outcomes = {k: v.clone() for k, v in safetensors.torch.load_file(file).items()}, set()

    def lists_in(node):
        inner = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        return [node][: isinstance(node, list) and bool(node)] + [
            x for n in inner for x in lists_in(n)
        ]

    @settings(max_examples=300)
    @given(st.randoms(), json_values)
    def check(chance, value):
        target = chance.choice(lists_in(tree := json.loads(text)))
        target[chance.randrange(len(target))] = value
        safetensors.torch.save_file(
            tensors, tmp_path / "forged", {"traincore.tree": json.dumps(tree)}
        )
        try:
            _contents.read(tmp_path / "forged", Decoder(print), MappedFiles())
            outcomes.add("read")
        except CheckpointError:
            outcomes.add("refused")

    check()
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    "tree",
    [
        ["dtype", "torch.load"],
        ["defaultdict", [], [], "eval"],
        ["os.system", "true"],
        ["numpy_scalar", "|O", "AAAAAAAAAAA="],
    ],
)
def test_a_tree_can_name_no_code(tree):
    with pytest.raises((ValueError, KeyError)):
        Decoder(print).decode(tree, {}.__getitem__)
