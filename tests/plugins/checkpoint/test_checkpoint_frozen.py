"""The option `frozen`: what is stored, and what comes back."""

import copy
import json
import math
import os
import shutil
import signal

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch import nn

import traincore
from support.checkpoints import kept
from support.frozen import (
    BASE_BYTES,
    WIDTH,
    Tuned,
    disk_use,
    flip_a_bit,
    killed_at_nth_call,
    on_ranks,
    shared_files,
    tune,
    update,
    weights,
)
from support.processes import run_child
from support.ranks import results, run_ranks
from traincore import CheckpointError, DamagedCheckpointError, Run, StateError
from traincore._cli import main
from traincore_checkpoint import Checkpoints
from traincore_checkpoint._frozen import digests, hint
from traincore_checkpoint._frozen import shared_files as sharing

KINDS = pytest.mark.parametrize("frozen", ["share", "skip"])
WAYS = pytest.mark.parametrize(
    "way", [{}, {"overlap": True}, {"background": False}], ids=["staged", "overlap", "live"]
)


def command(*arguments):
    return CliRunner().invoke(main, ["checkpoints", *map(str, arguments)])


def bases(folder):
    return disk_use(folder / "checkpoints") / BASE_BYTES


def manifest_of(folder):
    return json.loads(sorted(folder.glob("checkpoints/*/manifest.json"))[-1].read_text())


@WAYS
@KINDS
def test_a_resumed_run_is_exact_and_stores_the_base_once_or_never(frozen, way, tmp_path, caplog):
    for steps in (1, 3, 6):
        model = tune(tmp_path / "run", steps, frozen=frozen, **way)
    assert weights(model) == weights(tune(tmp_path / "copied", 6))
    assert list(kept(tmp_path / "run")) == [3, 4, 5, 6]
    assert int(bases(tmp_path / "run")) == {"share": 1, "skip": 0}[frozen]
    assert int(bases(tmp_path / "copied")) == 4
    assert manifest_of(tmp_path / "run")["format_version"] == 2
    assert not caplog.messages


@KINDS
def test_a_state_with_nothing_frozen_stays_in_format_1(frozen, tmp_path):
    tune(tmp_path, 2, Tuned().requires_grad_(), frozen=frozen)
    assert manifest_of(tmp_path)["format_version"] == 1


def test_a_plain_copy_of_one_checkpoint_loads_whole(tmp_path):
    model = tune(tmp_path / "run", 6, frozen="share")
    shutil.copytree(traincore.load(tmp_path / "run").path, tmp_path / "copy", symlinks=True)
    assert command("export", tmp_path / "run", "-o", tmp_path / "w.safetensors").exit_code == 0
    shutil.rmtree(tmp_path / "run")
    assert weights(traincore.load(tmp_path / "copy").state["model"]) == weights(model)
    assert weights(safetensors.torch.load_file(tmp_path / "w.safetensors")) == weights(model)
    assert command("verify", tmp_path / "copy").exit_code == 0


def test_the_budget_and_prune_count_a_shared_file_once(tmp_path):
    tune(tmp_path, 6, frozen="share", max_bytes=int(1.5 * BASE_BYTES))
    assert list(kept(tmp_path)) == [3, 4, 5, 6]
    assert command("prune", tmp_path, "--max-bytes", disk_use(tmp_path / "checkpoints") - 1)
    assert list(kept(tmp_path)) == [4, 5, 6]
    assert command("verify", tmp_path).exit_code == 0


@KINDS
def test_frozen_tensors_are_never_staged(frozen, tmp_path):
    model, plugin, staged = Tuned(width=1024), Checkpoints(frozen=frozen, every_steps=1), []
    with Run(tmp_path, state={"model": model}, plugins=[plugin]) as run:
        staged += [len(plugin._store._staging._bytes) for _ in run.steps(4)]
    assert 0 < max(staged) < model.base[0].weight.nbytes / 2


CHANGES = {
    "through data": lambda model: model.base[0].weight.data[-1, -1:].add_(1),
    "sign of zero": lambda model: model.base[0].weight.data[0, :1].neg_(),
    "swapped rows": lambda model: model.base[2].weight.copy_(model.base[2].weight.flip(0)),
    "replaced": lambda model: setattr(model.base[2].weight, "data", torch.ones(WIDTH, WIDTH) / 99),
    "unfrozen": lambda model: model.base.requires_grad_(),
}


@WAYS
@KINDS
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("steps", [(3,), (3, 4, 5, 6)], ids=["once", "from then on"])
def test_a_tensor_is_saved_from_the_moment_that_it_changes(steps, change, frozen, way, tmp_path):
    def build():
        model = Tuned()
        model.base[0].weight[0, 0] = 0
        return model

    def after_step(run):
        if run.step in steps:
            CHANGES[change](model)
        expected[run.step] = weights(model)

    expected = {}
    for last in (5, 7):
        tune(tmp_path, last, model := build(), after_step, frozen=frozen, keep_last=9, **way)
    for checkpoint in Checkpoints().list_checkpoints(tmp_path):
        traincore.load(checkpoint.path, {"model": (model := build())})
        assert weights(model) == expected.pop(checkpoint.step)
    assert not expected


@KINDS
def test_with_overlap_a_write_after_the_boundary_is_in_the_next_checkpoint(frozen, tmp_path):
    """The base is checked during the next step, which changes it."""
    model, plugins = Tuned(), {"checkpoint": {"frozen": frozen, "overlap": True, "every_steps": 1}}
    first = model.base[0].weight.clone()
    with Run(tmp_path, state={"model": model}, plugins=plugins) as run:
        for _ in run.steps(6):
            model.base[0].weight.copy_(first + (run.step == 5))
    for checkpoint in run.checkpoints():
        traincore.load(checkpoint.path, {"model": (model := Tuned())})
        assert torch.equal(model.base[0].weight, first + (checkpoint.step == 5))


@KINDS
def test_a_moving_average_that_starts_late_leaves_no_stale_copy(frozen, tmp_path):
    def run(folder, steps, **options):
        model = Tuned()
        average = copy.deepcopy(Tuned(1)).requires_grad_(False)

        def move(run):
            for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
                ours.lerp_(theirs.detach(), 0.1 * (run.step > 2))

        tune(folder, steps, model, move, {"average": average}, keep_last=1, **options)
        return weights(average)

    for steps in (2, 4, 8):
        found = run(tmp_path / "run", steps, frozen=frozen)
    assert found == run(tmp_path / "copied", 8)
    assert int(bases(tmp_path / "run")) == {"share": 2, "skip": 1}[frozen]


@KINDS
def test_what_is_trained_and_then_frozen_is_shared(frozen, tmp_path):
    def run(steps):
        model = Tuned().requires_grad_()
        freeze = lambda run: run.step == 2 and model.base.requires_grad_(False)  # noqa: E731
        return tune(tmp_path, steps, model, freeze, frozen=frozen)

    run(5)
    model = run(8)
    assert int(bases(tmp_path)) == 1
    assert weights(traincore.load(tmp_path).state["model"]) == weights(model)


def test_each_start_may_choose_another_kind(tmp_path, caplog):
    for steps, frozen in enumerate(["copy", "share", "skip", "copy", "skip", "share", "copy"], 1):
        model = tune(tmp_path / "run", steps, frozen=frozen, keep_last=9)
    assert weights(model) == weights(tune(tmp_path / "copied", 7))
    assert len({path.stat().st_ino for path in shared_files(tmp_path / "run")}) == 1
    assert not caplog.messages


class Odd(Tuned):
    """Tied, merely equal, strided, viewed, sparse and rare tensors, all frozen."""

    def __init__(self):
        super().__init__()
        flat = torch.randn(4096)
        frozen = {
            "equal": self.base[0].weight.clone(),
            "transposed": torch.randn(40, 50).t(),
            "first": flat[:3000],
            "second": flat[1000:],
            "rare": torch.randn(9, dtype=torch.complex128),
            "scalar": torch.tensor(2.0),
            "empty": torch.zeros(0, 3),
        }
        for name, tensor in frozen.items():
            setattr(self, name, nn.Parameter(tensor, requires_grad=False))
        self.tied = self.base[0].weight
        self.register_buffer("sparse", torch.eye(2000).to_sparse())


@KINDS
def test_odd_tensors_come_back_as_they_were(frozen, tmp_path):
    tune(tmp_path, 2, Odd(), frozen=frozen)
    model = tune(tmp_path, 3, Odd(), frozen=frozen)
    assert (tmp_path / "checkpoints/step-00000003/model.safetensors").stat().st_size < 9000
    (loaded := traincore.load(tmp_path)).restore({"model": (restored := Odd())})
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
    if frozen == "share":
        state = loaded.state["model"]
        torch.testing.assert_close(state, dict(model.state_dict()), rtol=0, atol=0)
        assert state["tied"].data_ptr() == state["base.0.weight"].data_ptr()
        assert state["equal"].data_ptr() != state["base.0.weight"].data_ptr()
        assert state["second"].data_ptr() == state["first"][1000:].data_ptr()


def quantized(library, seed=0):
    model = Tuned(seed)
    if library == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model.base, Int8WeightOnlyConfig())
    else:
        from bitsandbytes.nn import Linear4bit

        for index in (0, 2):
            layer = Linear4bit(WIDTH, WIDTH, quant_type="nf4", compress_statistics=False)
            layer.load_state_dict(model.base[index].state_dict())
            model.base[index] = layer.to("cpu").requires_grad_(False)
    return model


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("library", ["torchao", "bitsandbytes"])
def test_a_quantized_base(library, frozen, tmp_path, caplog):
    for steps in (2, 4):
        model = tune(tmp_path / "run", steps, quantized(library), frozen=frozen)
    expected = tune(tmp_path / "copied", 4, quantized(library))
    assert weights(model.head) == weights(expected.head)
    assert (tmp_path / "run/checkpoints/step-00000004/model.safetensors").stat().st_size < 12_000
    assert not [text for text in caplog.messages if "traincore" in text]
    if frozen == "skip":
        with pytest.raises(StateError, match=r"base\.2\.weight"):
            tune(tmp_path / "run", 5, quantized(library, seed=1), frozen=frozen)


@KINDS
def test_a_frozen_mask_is_no_divergence_and_a_frozen_nan_is(frozen, tmp_path, caplog):
    def run(folder, steps, value, **options):
        model = Tuned()
        model.mask = nn.Parameter(torch.full((9,), value), requires_grad=False)
        tune(tmp_path / folder, steps, model, **options)

    run("mask", 2, -math.inf, frozen=frozen)
    run("mask", 3, -math.inf)
    assert not caplog.messages
    run("nan", 2, math.nan, frozen=frozen)
    assert manifest_of(tmp_path / "nan")["finite"] is False


def test_without_hard_links_each_checkpoint_has_a_copy(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    model = tune(tmp_path, 3, frozen="share")
    assert [("no hard links" in text) for text in caplog.messages] == [True]
    assert weights(traincore.load(tmp_path).state["model"]) == weights(model)
    assert not list(tmp_path.glob("checkpoints/*/.*"))


def test_the_user_may_delete_the_checkpoints_of_a_live_run(tmp_path):
    def delete(run):
        for checkpoint in run.checkpoints() if run.step == 3 else ():
            shutil.rmtree(checkpoint.path)

    model = tune(tmp_path, 4, after_step=delete, frozen="share")
    assert weights(traincore.load(tmp_path).state["model"]) == weights(model)


# Skipping


def test_a_resume_names_the_skipped_tensors_that_differ_and_changes_nothing(tmp_path):
    tune(tmp_path, 2, frozen="skip")
    model = Tuned()
    model.base[2].bias[7] += 1
    before = weights(model)
    for attempt in (
        lambda: tune(tmp_path, 3, model),
        lambda: traincore.load(tmp_path, {"model": model}),
    ):
        with pytest.raises(StateError, match=r"were:\n  state\['model'\]\['base.2.bias'\]\nBuild"):
            attempt()
    assert weights(model) == before
    assert len(traincore.read_run(tmp_path).attempts) == 1


def test_load_and_export_say_that_skipped_tensors_are_missing(tmp_path, caplog):
    head = weights(tune(tmp_path, 2, frozen="skip").head)
    expected = {f"head.{key}": value for key, value in head.items()}
    assert weights(traincore.load(tmp_path).state["model"]) == expected
    assert command("export", tmp_path, "-o", tmp_path / "head.safetensors").exit_code == 0
    assert weights(safetensors.torch.load_file(tmp_path / "head.safetensors")) == expected
    assert ["lacks their keys" in caplog.messages[0], "4 frozen" in caplog.messages[1]] == [
        True
    ] * 2


@KINDS
def test_entries_that_are_added_before_training_and_during_it(frozen, tmp_path):
    def run(folder, steps, **options):
        model, plugins = Tuned(), {"checkpoint": {"every_steps": 1, **options}}
        with Run(folder, plugins=plugins, max_steps=steps) as run:
            run.add_state("model", model)
            teacher = copy.deepcopy(model.head).requires_grad_(False)
            if run.step >= 2:
                run.add_state("teacher", teacher)
            for _ in run.steps(99):
                update(model)
                if run.step == 2:  # the next start cannot make this one
                    run.add_state(
                        "teacher", teacher := copy.deepcopy(model.head).requires_grad_(False)
                    )
        return weights(model), weights(teacher)

    for steps in (1, 2, 4, 5, 6):
        found = run(tmp_path / "run", steps, frozen=frozen)
    assert found == run(tmp_path / "copied", 6)
    assert int(bases(tmp_path / "run")) == {"share": 1, "skip": 0}[frozen]


# Damage


@WAYS
def test_a_damaged_shared_file_is_written_again_and_mends_the_older_ones(way, tmp_path, caplog):
    def damage(run):
        if run.step == 3:
            run.checkpoints()
            flip_a_bit(shared_files(tmp_path)[0])
            assert "2 of 2 checkpoints are damaged" in command("verify", tmp_path).output

    tune(tmp_path, 4, after_step=damage, frozen="share", **way)
    assert ["is written again" in text for text in caplog.messages] == [True]
    assert "0 of 4 checkpoints are damaged" in command("verify", tmp_path).output
    assert int(bases(tmp_path)) == 1


def test_a_tensor_that_changes_while_its_file_is_written_again_fails_the_save(tmp_path):
    tensor = torch.zeros(9)
    stale = {digests.digest_of(tensor): tensor.add_(1)}
    with pytest.raises(CheckpointError, match="changed before it could be written again"):
        sharing.SharedFile.write(stale, tmp_path / "file", verify=True)


DAMAGE = {
    "a tensor": flip_a_bit,
    "the header": lambda path: flip_a_bit(path, 8),
    "its length": lambda path: os.truncate(path, 100),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_resume_recovers_a_damaged_shared_file_from_the_script(damage, tmp_path, caplog):
    tune(tmp_path / "run", 2, frozen="share")
    DAMAGE[damage](shared_files(tmp_path / "run")[0])
    with pytest.raises(DamagedCheckpointError, match="Every checkpoint"):
        tune(tmp_path / "run", 4, Tuned(seed=1), frozen="share")
    assert weights(tune(tmp_path / "run", 4, frozen="share")) == weights(tune(tmp_path / "all", 4))
    assert "recovered bit for bit" in caplog.messages[0]
    assert "0 of 4 checkpoints are damaged" in command("verify", tmp_path / "run").output


def test_what_the_script_lacks_is_taken_from_the_whole_parts_of_a_damaged_file(tmp_path):
    model = Tuned()
    model.base[0].bias += 1
    tune(tmp_path, 2, model, frozen="share")
    path = shared_files(tmp_path)[0]
    flip_a_bit(path, sharing.read_places(path)[digests.digest_of(model.base[2].weight)]["start"])
    assert weights(tune(tmp_path, 2, frozen="share")) == weights(model)


def test_a_kill_at_each_link_and_rename(tmp_path):
    expected, nth = weights(tune(tmp_path / "unbroken", 4)), 0
    while child := run_child(killed_at_nth_call, folder := tmp_path / str(nth := nth + 1), nth):
        assert weights(tune(folder, 4, frozen="share", keep_last=2)) == expected
        assert command("verify", folder).exit_code == 0
        if child.code != -signal.SIGKILL:
            break
    assert (child.code, nth > 10) == (0, True), child.output


def test_several_ranks_and_then_one(tmp_path):
    results(run_ranks(2, on_ranks, tmp_path, 2))
    flip_a_bit(shared_files(tmp_path / "fsdp-share")[1])  # rank 1's
    found, _ = results(run_ranks(2, on_ranks, tmp_path, 5))
    for (kind, frozen), each in found.items():
        folder = tmp_path / f"{kind}-{frozen}"
        traincore.load(folder, {"model": (model := Tuned())})
        assert weights(model) == each == found[kind, "copy"]
        stored = {"copy": 4, "share": 1, "skip": int(kind == "fsdp")}  # shards are not skipped
        assert int(bases(folder)) == stored[frozen], (kind, frozen)


# The hint, and digests


@pytest.mark.parametrize(
    ("case", "hints"), [("frozen", 1), ("shared", 0), ("trained", 0), ("moving", 0), ("small", 0)]
)
def test_the_hint_comes_once_for_a_large_state_that_is_mostly_frozen(
    case, hints, tmp_path, monkeypatch, caplog
):
    if case != "small":
        monkeypatch.setattr(hint, "_LARGE", BASE_BYTES // 2)
    for steps in (2, 4):
        model = Tuned().requires_grad_() if case == "trained" else Tuned()
        moving = list(model.base.parameters()) if case == "moving" else []

        def move(run, moving=moving):
            for each in moving:
                each.mul_(0.9)

        tune(tmp_path, steps, model, move, frozen="share" if case == "shared" else "copy")
    assert ['frozen="share"' in text and 'frozen="skip"' in text for text in caplog.messages] == [
        True
    ] * hints


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_device_moves_only_the_tensors_whose_fingerprints_are_new(device, monkeypatch):
    def digest_of(tensor):
        moved.append(tensor)
        return real(tensor)

    real, moved, digester = digests.digest_of, [], digests.Digester()
    monkeypatch.setattr(digests, "_is_on_device", lambda _: True)
    monkeypatch.setattr(digests, "_WORDS", 64)
    monkeypatch.setattr(digests, "digest_of", digest_of)
    tensors = [
        torch.randn(30, 9).t(),
        torch.randn(8).half()[1:],
        torch.tensor(True),
        torch.zeros(200),
    ]
    tensors = [each.to(device) for each in tensors]
    generator = torch.get_rng_state()
    for change, count in [
        (lambda: None, 4),
        (lambda: None, 0),
        (lambda: tensors[0].copy_(tensors[0].flip(1)), 1),
        (lambda: tensors[1][-1].neg_(), 1),
        (lambda: tensors[3][190:192].neg_(), 1),
    ]:
        change()
        moved.clear()
        assert digester.digests(tensors) == [real(each.cpu()) for each in tensors]
        assert len(moved) == count
    assert torch.equal(generator, torch.get_rng_state())
