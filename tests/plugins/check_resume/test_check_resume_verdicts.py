"""Sound scripts exit with 0, faulty ones with 1 and the right variable, and the rest with 2."""

import re

import pytest

from support.check_resume import check, variables_in
from support.examples import EXAMPLES, run_example

NATURAL_FAULTS = {
    "gan": (
        {r"run.train\(loader, enumerate=True\)": "enumerate(run.train(loader))"},
        {"i"},
        "Fix: Take `i` from run.train(loader, enumerate=True)",
    ),
    "recurrent": (
        {r'carried\["hidden"\]': "hidden"},
        {"hidden"},
        "Fix: Keep `hidden` in a dict",
    ),
    "dqn": (
        {r"state \|= .*": ""},
        {"buffer", "corridor", "target"},
        "Fix: Add `traincore.attributes(corridor)`, `traincore.attributes(buffer)`, `target` to",
    ),
}


@pytest.mark.parametrize("name", NATURAL_FAULTS)
def test_an_example_is_exact_and_its_natural_form_leads_to_it(name):
    source = (EXAMPLES / f"{name}.py").read_text()
    result = check(source, "--steps", 70, setup="")
    assert result.exit_code == 0, result.output
    assert "warned" not in result.stdout

    edits, culprits, fix = NATURAL_FAULTS[name]
    for pattern, replacement in edits.items():
        source = re.sub(pattern, replacement, source)
    result = check(source, "--steps", 70, setup="")
    assert result.exit_code == 1, result.output
    assert {each.split(".")[0] for each in variables_in(result.stdout)} == culprits
    assert fix in result.stdout


@pytest.mark.slow
def test_the_examples_learn(tmp_path):
    radii = run_example("gan.py", tmp_path / "gan")["radii"]
    assert (radii - 2).abs().mean() < 0.4
    assert run_example("recurrent.py", tmp_path / "recurrent")["run"].metrics["val/loss"] < 0.5
    assert run_example("dqn.py", tmp_path / "dqn")["policy"].all()


def test_a_sound_script_is_killed_at_each_kind_of_place_and_its_clocks_fail_nothing(scratch):
    result = check("""
        state["totals"] = totals = {"busy": 0.0}
        with traincore.Run("run", state=state, extra_plugins=["monitor"]) as run:
            began, seen = time.time(), []
            for epoch in run.epochs(3):
                for x in run.train(loader, accumulate=2):
                    seen.append(update(run, x))
                    totals["busy"] += time.time() - began
                    run.log({"pace": len(seen) / (time.time() - began)})
                for x in run.evaluate(loader):
                    run.log({"loss": model(x).mean()})
            print("the script's own output")
    """)
    assert result.exit_code == 0, result.output
    assert "in all 18 steps" in result.stdout
    assert re.findall(r"killed (.*), and resumed from step (\d+)", result.stdout) == [
        ("after an epoch's end", "6"),
        ("in mid-epoch", "8"),
        ("in an evaluation", "12"),
        ("in mid-epoch", "13"),
    ]
    assert "busy" in result.stdout
    assert "pace" in result.stdout
    assert "own output" not in result.output
    assert not list(scratch.iterdir())


SOUND = {
    "fit, with evaluations inside steps": """
        options = {"checkpoint": {"monitor": "val/loss", "every_steps": 1, "keep_last": 1}}
        with traincore.Run("run", extra_plugins=options, max_steps=25) as run:
            loss = lambda model, x: model(x).square().mean()
            traincore.fit(
                run, model, optimizer, loss, loader, loader,
                epochs=99, evaluate_every=5, load_best=True,
            )
    """,
    "an endless loop of its own": """
        with traincore.Run("run", state=state) as run:
            while True:
                for x in run.train(loader):
                    update(run, x)
    """,
    "train_step": """
        with traincore.Run("run", state=state) as run:
            batches = run.add_loader("train", loader, cycle=True)
            while run.step < 10**9:
                with run.train_step():
                    update(run, next(batches))
    """,
    "a stateful loader in state": """
        from torchdata.stateful_dataloader import StatefulDataLoader
        state["loader"] = loader = StatefulDataLoader(loader.dataset, 4)
        with traincore.Run("run", state=state) as run:
            train(run, 2)
    """,
}


@pytest.mark.parametrize("shape", SOUND)
def test_loops_of_other_shapes_are_exact(shape):
    result = check(SOUND[shape], "--steps", 30)
    assert result.exit_code == 0, result.output
    assert result.stdout.count("resumed from step") >= 2


FAULTY = {
    "scheduler.last_epoch": """
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        with traincore.Run("run", state=state) as run:
            for epoch in run.epochs(3):
                total = 0
                for x in run.train(loader):
                    total += update(run, x)
                print(total)
                scheduler.step()
    """,
    "noise's variable own": """
        def make_noise():
            own = random.Random(1)
            return lambda: own.random()

        def main(noise):
            with traincore.Run("run", state=state) as run:
                last, losses = None, []
                for x in run.train(loader):
                    last = update(run, x + noise())
                    losses.append(last)

        main(make_noise())
    """,
    "extra": """
        extra = itertools.cycle(torch.randn(50, 3))
        with traincore.Run("run", state=state) as run:
            for x in run.train(loader):
                update(run, x + next(extra))
    """,
    "z": """
        with traincore.Run("run", state=state) as run:
            for x, z in zip(run.train(loader), torch.randn(50, 3)):
                update(run, x + z)
    """,
    "total": """
        with traincore.Run("run", state=state) as run:
            for epoch in run.epochs(2):
                total = 0
                for x in run.train(loader):
                    total += update(run, x)
                run.log({"total": total})
    """,
}


@pytest.mark.parametrize("culprit", FAULTY)
def test_only_the_variable_that_matters_is_named(culprit):
    result = check(FAULTY[culprit])
    assert result.exit_code == 1, result.output
    assert variables_in(result.stdout) == [culprit], result.output


def test_the_first_step_that_differs_may_come_long_after_the_resume():
    result = check("""
        def main():
            with traincore.Run("run", state=state) as run:
                count = 0
                for _ in run.steps(40):
                    count += 1
                    update(run, torch.randn(4, 3) * (2 if count == 27 else 1))

        main()
    """)
    assert "Not exact: step 27 is the first that differs." in result.stdout
    assert re.search(r"\n  count +26 +9 +train.py, main\(\)\n", result.stdout), result.output


def test_a_note_says_what_was_not_reached_and_its_flag_reaches_it():
    script = """
        with traincore.Run("run", state=state) as run:
            decay = 1
            for epoch in run.epochs(3):
                for x in run.train(DataLoader(torch.randn(10**5, 3), 4)):
                    update(run, x * decay)
                decay /= 2
                for _ in run.evaluate(itertools.count()):
                    pass
    """
    result = check(script, "--steps", 21, "--evaluation-batches", 3)
    assert result.exit_code == 0, result.output
    assert "No kill came after an epoch's end" in result.stdout
    assert "Evaluations were ended after 3 batches" in result.stdout
    flag = re.search(r"--epoch-batches \d+", result.stdout)[0]
    result = check(script, "--steps", 21, "--evaluation-batches", 3, *flag.split())
    assert (result.exit_code, variables_in(result.stdout)) == (1, ["decay"]), result.output


def test_a_lost_scheduler_that_has_not_acted_yet_gets_a_note():
    script = """
        class Trainer:
            def fit(self):
                self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 500)
                with traincore.Run("run", state=state) as run:
                    for _ in run.steps(1000):
                        update(run, torch.ones(4, 3))
                        self.scheduler.step()

        Trainer().fit()
    """
    result = check(script, "--steps", 5)
    assert result.exit_code == 0, result.output
    assert "Note: `self.scheduler` is lost in a resume" in result.stdout


def test_a_script_that_fails_only_after_a_resume_is_not_exact():
    result = check("""
        with traincore.Run("run", state=state) as run:
            for x in run.train(loader):
                if run.step == 1:
                    first = x
                update(run, x - first)
    """)
    assert result.exit_code == 1
    assert "NameError: name 'first' is not defined" in result.stdout


def test_reading_the_real_folder_after_training_gets_only_a_note():
    result = check("""
        with traincore.Run("runs/one", state=state) as run:
            for _ in run.steps(2):
                update(run, torch.ones(4, 3))
        traincore.load("runs/one")
    """)
    assert result.exit_code == 0, result.output
    assert re.search("failed after its run had ended.*There is nothing at", result.stdout)


def test_a_failure_in_an_empty_pass_is_started_again_as_a_user_would():
    result = check("""
        with traincore.Run("run", state=state) as run:
            for epoch in run.epochs(3):
                for x in run.train(loader):
                    loss = update(run, x)
                print(loss)
                for x in run.evaluate(loader):
                    pass
    """)
    assert result.exit_code == 0, result.output
    assert "A resume from the last batch of a pass failed" in result.stdout


UNCHECKED = {
    "two unbroken runs already differ": """
        with traincore.Run("run", state=state) as run:
            for step in run.steps(40):  # the first kill comes before the unseeded draw
                update(run, torch.ones(4, 3) * (random.Random().random() if step > 34 else 1))
    """,
    "ZeroDivisionError": """
        with traincore.Run("run", state=state) as run:
            for step in run.steps(9):
                1 / (5 - step)
    """,
    "failed with exit code 3": """
        with traincore.Run("run", state=state) as run:
            train(run, 1)
        raise SystemExit(3)
    """,
    "no plugin that stores checkpoints": """
        with traincore.Run("run", state=state, plugins=[]) as run:
            train(run, 1)
    """,
    "entered no traincore.Run": "",
}


@pytest.mark.parametrize("reason", UNCHECKED)
def test_what_cannot_be_checked_exits_with_2_and_says_why(reason):
    result = check(UNCHECKED[reason])
    assert result.exit_code == 2, result.output
    assert reason in result.stdout
