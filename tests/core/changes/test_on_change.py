"""Starting a run again with other settings."""

import json
import logging
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import traincore
from support.ranks import results, run_ranks
from support.training import files_in
from traincore import ConfigError, Run
from traincore._checkpointing.on_change import OnChange

STEPS = 6
SAVE = {"checkpoint": {"every_steps": 4}}


def train(
    folder,
    epochs,
    lr=0.1,
    *,
    schedule=None,
    by_hand=None,
    joins="at entry",
    kill=None,
    options=None,
    hparams=None,
    **arguments,
):
    """Returns the options with which each step ran."""
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr, **options or {})
    state = {"model": model, "optimizer": optimizer}
    if schedule and joins != "made late":
        state["scheduler"] = schedule(optimizer)
    at_entry = {} if joins == "added" else state
    hparams = {"lr": lr} if hparams is None else hparams
    seen = []
    with Run(folder, state=at_entry, hparams=hparams, plugins=SAVE, **arguments) as run:
        for name in reversed(state):
            run.add_state(name, state[name])
        if joins == "made late":
            run.add_state("scheduler", schedule(optimizer))
        scheduler = run.state.get("scheduler")
        for _ in range(epochs) if joins == "added" else run.epochs(epochs):
            for _ in run.train(range(STEPS)):
                if run.step == kill:
                    raise InterruptedError
                group = optimizer.param_groups[0]
                if by_hand:
                    by_hand(run.step, group, lr)
                seen.append((float(group["lr"]), group["betas"][0], group["weight_decay"]))
                model(torch.randn(2)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                if isinstance(scheduler, schedulers.ReduceLROnPlateau):
                    scheduler.step(1.0)
                elif scheduler:
                    scheduler.step()
    return seen


def assert_close(first, second):
    torch.testing.assert_close(first, second, rtol=1e-9, atol=1e-15)


def linear_decay(step, *, length):
    return 1 - step / length


def warm_up_then_cosine(optimizer, length):
    parts = [
        schedulers.LinearLR(optimizer, 0.1, 1, 3),
        schedulers.CosineAnnealingLR(optimizer, length),
    ]
    return schedulers.SequentialLR(optimizer, parts, [3])


SCHEDULES = {
    "cosine": lambda o, n: schedulers.CosineAnnealingLR(o, n, 1e-4),
    "one cycle": lambda o, n: schedulers.OneCycleLR(o, 3 * o.defaults["lr"], total_steps=n),
    "cyclic": lambda o, n: schedulers.CyclicLR(o, o.defaults["lr"], 0.5, n // 4),
    "gamma": lambda o, n: schedulers.StepLR(o, 2, 1 - 2 / n),
    "milestones": lambda o, n: schedulers.MultiStepLR(o, [n // 4, n // 2]),
    "restarts": lambda o, n: schedulers.CosineAnnealingWarmRestarts(o, n // 4, 2),
    "sequential": warm_up_then_cosine,
    "chained": lambda o, n: schedulers.ChainedScheduler(
        [schedulers.ExponentialLR(o, 0.9), schedulers.PolynomialLR(o, n)]
    ),
    "closure": lambda o, n: schedulers.LambdaLR(o, lambda step: min(step / 2, 1 - step / n)),
    "partial": lambda o, n: schedulers.LambdaLR(o, partial(linear_decay, length=n)),
}


def schedule_of(name, length):
    return lambda optimizer: SCHEDULES[name](optimizer, length)


def decay_by_hand(step, group, _):
    if step % 3 == 0:
        group["lr"] *= 0.7


def formula(step, group, lr):
    group["lr"] = lr / math.sqrt(step)


def plateau(optimizer, patience=1):
    return schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience)


@pytest.mark.parametrize(
    "job",
    [
        {"by_hand": decay_by_hand},
        {"schedule": plateau},
        {"schedule": schedule_of("one cycle", 20), "joins": "made late"},
        {"schedule": schedule_of("cosine", 20), "joins": "made late"},
        {"schedule": schedule_of("gamma", 20), "joins": "added"},
        *({"schedule": schedule_of(name, 20)} for name in SCHEDULES),
    ],
)
def test_an_unchanged_script_resumes_exactly_and_in_silence(job, tmp_path, caplog):
    with pytest.raises(InterruptedError):
        train(tmp_path / "cut", 3, kill=11, **job)
    with pytest.raises(InterruptedError):
        train(tmp_path / "cut", 3, kill=9, on_change="error", **job)
    resumed = train(tmp_path / "cut", 3, on_change="apply", **job)
    assert resumed == train(tmp_path / "whole", 3, **job)[8:]
    assert caplog.messages == []
    assert traincore.read_run(tmp_path / "cut").attempts[-1]["resume_check"] == "verified"


@pytest.mark.parametrize("joins", ["at entry", "added", "made late"])
def test_a_kept_value_is_named_at_each_resume_and_can_be_applied_later(joins, tmp_path, caplog):
    job = {"schedule": schedule_of("gamma", 20), "joins": joins}
    old, new = (train(tmp_path / str(lr), 4, lr, **job) for lr in (0.1, 0.02))
    train(folder := tmp_path / "run", 1, **job)
    for epochs in (2, 3):
        caplog.clear()
        assert train(folder, epochs, 0.02, **job) == old[STEPS * (epochs - 1) : STEPS * epochs]
        [message] = caplog.messages
        assert "hparams differ" in message
        assert "not in force" in message
        assert "optimizer.param_groups[0].lr: 0.1 -> 0.02" in message
        assert 'on_change="apply"' in message
        assert traincore.read_run(folder).hparams == traincore.load(folder).hparams == {"lr": 0.1}
    assert_close(train(folder, 4, 0.02, on_change="apply", **job), new[3 * STEPS :])
    info = traincore.read_run(folder)
    assert info.hparams == {"lr": 0.02}
    assert [each["hparams"]["lr"] for each in info.attempts] == [0.1, 0.02, 0.02, 0.02]
    caplog.clear()
    train(folder, 5, 0.02, **job)
    assert caplog.messages == []


def test_going_back_to_the_old_value_ends_the_warning(tmp_path, caplog):
    train(tmp_path, 1)
    train(tmp_path, 2, 0.5)
    caplog.clear()
    train(tmp_path, 3, on_change="error")
    assert caplog.messages == []


def test_only_the_hparams_that_are_not_in_force_keep_their_old_values(tmp_path):
    def hparams(lr, beta, note):
        return {"optim": {"base_lr": lr, "betas": [beta, 0.99]}, "note": note}

    train(tmp_path, 1, 4 * 0.1, options={"betas": (0.9, 0.99)}, hparams=hparams(0.1, 0.9, "a"))
    train(tmp_path, 2, 4 * 0.3, options={"betas": (0.8, 0.99)}, hparams=hparams(0.3, 0.8, "b"))
    assert traincore.read_run(tmp_path).hparams == hparams(0.1, 0.9, "b")


@pytest.mark.parametrize(
    ("name", "joins", "lr"),
    [
        *((name, "at entry", 0.1) for name in SCHEDULES),
        *((name, "added", 0.03) for name in SCHEDULES),
        *((name, "made late", 0.03) for name in ("cosine", "one cycle", "sequential", "closure")),
    ],
)
def test_an_applied_schedule_is_that_of_a_run_that_always_had_it(name, joins, lr, tmp_path, caplog):
    with pytest.raises(InterruptedError):
        train(tmp_path / "cut", 2, schedule=schedule_of(name, 12), joins=joins, kill=11)
    job = {"schedule": schedule_of(name, 30), "joins": joins, "hparams": {"lr": 0.1}}
    with caplog.at_level(logging.INFO, "traincore"):
        resumed = train(tmp_path / "cut", 3, lr, on_change="apply", **job)
    resumed += train(tmp_path / "cut", 4, lr, **job)
    assert_close(resumed, train(tmp_path / "whole", 4, lr, **job)[8:])
    assert [record.levelname for record in caplog.records] == ["INFO"]
    assert traincore.read_run(tmp_path / "cut").attempts[1]["resume_check"] == "unchecked"


@pytest.mark.parametrize(
    "job",
    [
        {"by_hand": decay_by_hand},
        {"schedule": plateau},
        {"schedule": schedule_of("gamma", 20), "by_hand": decay_by_hand},
    ],
)
def test_a_new_base_rate_scales_what_the_run_has_decayed(job, tmp_path):
    options = {"betas": (0.8, 0.9), "weight_decay": 0.5}
    train(tmp_path / "cut", 2, **job)
    resumed = train(tmp_path / "cut", 3, 0.02, options=options, on_change="apply", **job)
    assert_close(resumed, train(tmp_path / "whole", 3, 0.02, options=options, **job)[2 * STEPS :])


def test_a_new_patience_keeps_the_plateaus_reductions(tmp_path):
    before = train(tmp_path, 1, schedule=plateau)
    after = train(tmp_path, 2, schedule=partial(plateau, patience=50), on_change="apply")
    assert set(after) == {before[-1]} != {before[0]}


def test_another_kind_of_scheduler_can_be_applied(tmp_path):
    train(tmp_path / "cut", 1, schedule=schedule_of("gamma", 20))
    job = {"schedule": schedule_of("cosine", 20)}
    resumed = train(tmp_path / "cut", 2, on_change="apply", **job)
    assert_close(resumed, train(tmp_path / "whole", 2, **job)[STEPS:])


def test_a_rate_that_is_a_tensor_can_be_applied(tmp_path):
    job = {"schedule": schedule_of("cosine", 20), "hparams": {}}
    train(tmp_path / "cut", 1, torch.tensor(0.1), **job)
    resumed = train(tmp_path / "cut", 2, torch.tensor(0.02), on_change="apply", **job)
    whole = train(tmp_path / "whole", 2, torch.tensor(0.02), **job)
    torch.testing.assert_close(resumed, whole[STEPS:], rtol=1e-5, atol=0)


def test_a_schedule_that_is_shorter_than_the_run_is_refused(tmp_path):
    train(tmp_path, 2, schedule=schedule_of("one cycle", 12))
    before = files_in(tmp_path)
    with pytest.raises(ConfigError, match="cannot step the new OneCycleLR"):
        train(tmp_path, 3, schedule=schedule_of("one cycle", 8), on_change="apply")
    assert files_in(tmp_path) == before


def test_an_option_that_needs_other_state_is_not_applied(tmp_path, caplog):
    train(tmp_path, 1)
    assert len(train(tmp_path, 2, options={"amsgrad": True}, on_change="apply")) == STEPS
    assert "amsgrad: False -> True" in caplog.text
    assert "not in force" in caplog.text


@pytest.mark.parametrize("by_hand", [formula, lambda _, group, lr: group.update(lr=lr)])
def test_a_rate_that_the_script_sets_itself_is_in_force(by_hand, tmp_path, caplog):
    train(tmp_path, 1, by_hand=by_hand)
    train(tmp_path, 2, 0.02, by_hand=by_hand)
    assert "not in force" not in caplog.text
    assert traincore.read_run(tmp_path).hparams == {"lr": 0.02}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.5}, r"lr: 0\.1 -> 0\.5"),
        ({"options": {"weight_decay": 0.5}}, r"weight_decay: 0\.01 -> 0\.5"),
        ({"schedule": schedule_of("sequential", 30)}, r"_schedulers\[1\]\.T_max: 20 -> 30"),
        ({"hparams": {"max_epochs": 1, "width": 2}}, "width: not set -> 2"),
    ],
)
def test_error_refuses_a_change_and_leaves_the_folder_alone(change, named, tmp_path):
    job = {"schedule": schedule_of("sequential", 20), "hparams": {"max_epochs": 1}}
    train(tmp_path, 1, **job)
    before = files_in(tmp_path)
    with pytest.raises(ConfigError, match=named):
        train(tmp_path, 2, on_change="error", **job | change)
    assert files_in(tmp_path) == before
    assert train(tmp_path, 2, on_change="error", **job | {"hparams": {"max_epochs": 2}})


def test_error_refuses_an_added_entry_before_any_step(tmp_path):
    train(tmp_path, 1, joins="added", hparams={})
    with pytest.raises(ConfigError, match=r"lr: 0\.1 -> 0\.5"):
        train(tmp_path, 2, 0.5, joins="added", hparams={}, on_change="error")
    assert traincore.load(tmp_path).step == STEPS


def test_a_start_that_trains_nothing_still_names_the_change(tmp_path, caplog):
    train(tmp_path, 1, hparams={})
    assert train(tmp_path, 1, 0.5, hparams={}) == []
    assert "lr: 0.1 -> 0.5" in caplog.text


@pytest.mark.parametrize(("mode", "expected"), [("warn", 0.5), ("apply", 0.25)])
def test_a_dicts_value_is_a_setting_only_if_an_hparam_shows_it(mode, expected, tmp_path, caplog):
    def start(epochs, weight, clock):
        values = {"started": clock, "loss": {"weight": weight}}
        arguments = {"hparams": {"weight": weight}, "on_change": mode}
        with Run(tmp_path, state={"values": values}, plugins=SAVE, **arguments) as run:
            for _ in run.epochs(epochs):
                list(run.train([0]))
        return values

    start(1, 0.5, clock=10.0)
    start(2, 0.5, clock=20.0)
    assert caplog.messages == []
    assert start(3, 0.25, clock=30.0) == {"started": 10.0, "loss": {"weight": expected}}
    assert "values.loss.weight: 0.5 -> 0.25" in caplog.text
    assert traincore.read_run(tmp_path).hparams == {"weight": expected}


@pytest.mark.parametrize("mode", ["warn", "apply"])
@pytest.mark.parametrize("reuse", ["the same objects", "loaded by hand"])
def test_objects_that_have_trained_are_no_change(reuse, mode, tmp_path, caplog):
    def make():
        model = nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters(), 1.0)
        return {
            "model": model,
            "optimizer": optimizer,
            "decay": schedulers.StepLR(optimizer, 1, 0.5),
        }

    state = make()
    for epochs in (1, 2, 3):
        if epochs > 1 and reuse == "loaded by hand":
            traincore.load(tmp_path, state := make())
        with Run(tmp_path, state=state, plugins=SAVE, on_change=mode) as run:
            for _ in run.epochs(epochs):
                for _ in run.train([0]):
                    state["model"](torch.ones(1)).backward()
                    state["optimizer"].step()
                state["decay"].step()
    assert state["optimizer"].param_groups[0]["lr"] == 1 / 8
    assert caplog.messages == []


def test_groups_that_the_run_added_keep_their_rates(tmp_path):
    def start(epochs, lr):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD([model.weight], lr)
        state = {
            "model": model,
            "optimizer": optimizer,
            "decay": schedulers.StepLR(optimizer, 1, 0.5),
        }
        with Run(tmp_path, state=state, plugins=SAVE, on_change="apply") as run:
            for epoch in run.epochs(epochs):
                if epoch == 1:
                    optimizer.add_param_group({"params": [model.bias], "lr": 8.0})
                for _ in run.train([0]):
                    optimizer.step()
                state["decay"].step()
        return [group["lr"] for group in optimizer.param_groups]

    assert start(2, 1.0) == [0.25, 4.0]
    assert start(3, 4.0) == [0.5, 2.0]


def test_wrappers_of_accelerate_get_the_new_settings(tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def start(folder, epochs, lr, length):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters(), lr)
        parts = model, optimizer, schedulers.CosineAnnealingLR(optimizer, length)
        model, optimizer, scheduler = accelerate.Accelerator(cpu=True).prepare(*parts)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        with Run(folder, state=state, plugins=SAVE, on_change="apply") as run:
            for _ in run.epochs(epochs):
                for _ in run.train(range(3)):
                    optimizer.step()
                    scheduler.step()
        return optimizer.param_groups[0]["lr"]

    start(tmp_path / "cut", 1, 0.1, 3)
    assert_close(start(tmp_path / "cut", 2, 0.3, 9), start(tmp_path / "whole", 2, 0.3, 9))


@pytest.mark.parametrize(
    "schedule",
    [None, plateau, *(schedule_of(n, 20) for n in ("one cycle", "sequential", "closure"))],
)
def test_a_checkpoint_with_no_record_shows_changes_by_its_hparams(
    schedule, tmp_path, monkeypatch, caplog
):
    job = {"schedule": schedule, "by_hand": None if schedule else decay_by_hand}
    with monkeypatch.context() as patch:
        patch.setattr(OnChange, "state_dict", lambda _: None)  # as in the first release
        for name in ("same", "changed"):
            train(tmp_path / name, 1, **job)
    same = train(tmp_path / "same", 2, on_change="apply", **job)
    assert same == train(tmp_path / "old", 2, **job)[STEPS:]
    assert caplog.messages == []
    changed = train(tmp_path / "changed", 2, 0.02, on_change="apply", **job)
    assert_close(changed, train(tmp_path / "new", 2, 0.02, **job)[STEPS:])
    assert "does not record" in caplog.text


def fit(folder, epochs, lr=0.1, mode="warn", **options):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    scheduler = schedulers.StepLR(optimizer, 1, 0.5)
    with Run(folder, hparams={"lr": lr}, plugins=SAVE, on_change=mode) as run:
        data = [torch.ones(1, 1)] * 4
        loss = lambda model, batch: model(batch).sum()  # noqa: E731
        traincore.fit(
            run, model, optimizer, loss, data, epochs=epochs, scheduler=scheduler, **options
        )
    return optimizer.param_groups[0]["lr"]


def test_fit_names_its_changed_options_once(tmp_path, caplog):
    fit(tmp_path, 1)
    fit(tmp_path, 2)
    assert caplog.messages == []
    fit(tmp_path, 3, 0.4, clip_norm=1.0, precision="bf16")
    [message] = caplog.messages
    for line in (
        "clip_norm=): None -> 1.0",
        "precision=): None -> 'torch.bfloat16'",
        "[0].lr: 0.1",
    ):
        assert line in message
    caplog.clear()
    assert fit(tmp_path, 4, 0.4, "apply", clip_norm=1.0, precision=torch.bfloat16) == 0.4 / 16
    assert "fit(" not in caplog.text
    with pytest.raises(ConfigError, match=r"fit\(clip_norm=\)"):
        fit(tmp_path, 5, 0.4, "error", precision="bf16")


@pytest.mark.parametrize("outcome", ["completed", "killed"])
def test_another_accumulate_of_fit_is_named_once(outcome, tmp_path, caplog):
    fit(tmp_path, 1)
    file = tmp_path / "run.json"
    info = json.loads(file.read_text())
    info["attempts"][0]["outcome"] = outcome
    file.write_text(json.dumps(info))
    fit(tmp_path, 2, accumulate=2)
    assert caplog.text.count("accumulate") == 1


def start_on_rank(rank, folder):
    def start(epochs, lr, mode):
        return train(folder, epochs, lr, hparams={"lr": lr, "rank": rank}, on_change=mode)[0][0]

    rates = [start(1, 0.1, "warn"), start(2, 0.1, "error"), start(3, 0.5, "warn")]
    with pytest.raises(ConfigError, match=r"0\.1 -> 0\.5"):
        start(4, 0.5, "error")
    return [*rates, start(4, 0.5, "apply")]


def test_every_rank_refuses_and_applies_and_one_warns(tmp_path):
    children = run_ranks(2, start_on_rank, tmp_path)
    assert results(children) == [[0.1, 0.1, 0.1, 0.5]] * 2
    assert "".join(child.output for child in children).count("not in force") == 1
