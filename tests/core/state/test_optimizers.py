"""Optimizers: groups that change, parameters matched by name, and the dtypes of their state."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, NAdam, lr_scheduler

import traincore
from traincore import StateError


def three_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))


def rates(optimizer):
    return [(group["lr"], len(group["params"])) for group in optimizer.param_groups]


@pytest.mark.parametrize("when", ["top", "step", "end"])
def test_groups_added_during_the_run(when, assert_exact):
    def script(job):
        model = three_layers()
        optimizer = Adam(model[2].parameters(), 0.01)
        layers = {"top": {1: 1, 2: 0}, "step": {4: 1, 5: 0}, "end": {0: 1, 1: 0}}[when]

        def add(at):
            if at in layers:
                optimizer.add_param_group({"params": model[layers[at]].parameters(), "lr": 0.1})

        job.fit(model, optimizer, **{when: add})
        assert "add_param_group" not in vars(optimizer)
        return rates(optimizer)

    assert_exact(script)


def test_a_group_of_whatever_is_still_frozen(assert_exact):
    def script(job):
        model = three_layers()
        model[:2].requires_grad_(False)
        optimizer = Adam([(k, p) for k, p in model.named_parameters() if p.requires_grad], 0.01)

        def top(epoch):
            if epoch == 1:
                frozen = [(k, p) for k, p in model.named_parameters() if not p.requires_grad]
                model.requires_grad_(True)
                optimizer.add_param_group({"params": frozen})

        job.fit(model, optimizer, top=top)
        return [group["param_names"] for group in optimizer.param_groups]

    assert_exact(script)


def test_groups_added_before_the_first_loop_and_between_two(assert_exact):
    def script(job):
        model = three_layers()
        optimizer = Adam(model[2].parameters(), 0.01)
        with job.run(model=model, optimizer=optimizer) as run:
            optimizer.add_param_group({"params": model[1].weight})
            job.train(run, model, optimizer, epochs=2)
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
            job.train(run, model, optimizer)
        return rates(optimizer)

    assert_exact(script)


def test_a_group_that_is_extended_and_one_that_is_removed(assert_exact):
    def script(job):
        model = three_layers()
        optimizer = Adam([{"params": model[2].parameters()}, {"params": model[1].parameters()}])

        def top(epoch):
            if epoch == 1:
                optimizer.param_groups[0]["params"].extend(model[0].parameters())
            if epoch == 2:
                for parameter in optimizer.param_groups.pop()["params"]:
                    optimizer.state.pop(parameter)

        job.fit(model, optimizer, top=top)
        return rates(optimizer)

    assert_exact(script, [[1, 4, 6, 8, 10]])


@pytest.mark.parametrize("kind", ["step", "cosine", "lambda", "plateau"])
def test_a_group_added_under_a_scheduler(kind, assert_exact):
    def script(job):
        model = three_layers()
        optimizer = SGD(model[2].parameters(), 0.1, momentum=0.9)
        scheduler = {
            "step": lambda: lr_scheduler.StepLR(optimizer, 2, 0.5),
            "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, 12),
            "lambda": lambda: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
            "plateau": lambda: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
        }[kind]()

        def top(epoch):
            if epoch == 1:
                optimizer.add_param_group({"params": model[0].parameters(), "initial_lr": 0.1})
                for name in ("base_lrs", "lr_lambdas", "min_lrs"):
                    if each := getattr(scheduler, name, None):
                        each.append(each[0])

        def step(_):
            scheduler.step(*[1.0][: kind == "plateau"])

        job.fit(model, optimizer, state={"scheduler": scheduler}, top=top, step=step)
        return rates(optimizer)

    assert_exact(script)


def test_a_function_that_the_script_does_not_add_again_is_named(start, caplog):
    def script(job):
        model = three_layers()
        optimizer = SGD(model[2].parameters(), 0.1)
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda _: 1)

        def top(epoch):
            if epoch == 1:
                optimizer.add_param_group({"params": model[0].parameters()})
                scheduler.lr_lambdas.append(lambda _: 2)

        job.fit(model, optimizer, state={"scheduler": scheduler}, top=top)

    start(script, 4)
    start(script, 8)
    assert not caplog.messages
    start(script)
    assert "state['scheduler']['lr_lambdas'] lacks a function" in caplog.text


def test_a_group_for_a_module_that_is_made_during_the_run(assert_exact):
    def script(job):
        model, heads = three_layers(), []
        optimizer = Adam(model.parameters(), 0.01)
        with job.run(model=model, optimizer=optimizer) as run:

            def top(epoch):
                if epoch >= 1 and not heads:
                    heads.append(run.add_state("head", nn.PReLU()))
                    optimizer.add_param_group({"params": heads[0].parameters()})

            job.train(run, lambda x: heads[0](model(x)) if heads else model(x), optimizer, top=top)
        return heads[0].weight.item()

    assert_exact(script, [[2, 4, 8]])


class Branches(nn.ModuleDict):
    def __init__(self, backwards):
        layers = [(name, nn.Linear(4, 4)) for name in "abc"]
        layers[2][1].weight = layers[0][1].weight
        super().__init__(layers[::-1] if backwards else layers)

    def forward(self, x):
        return self["c"](self["a"](x) + 10 * self["b"](-x))


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("added_late", [False, True])
def test_parameters_that_come_in_another_order(grouped, added_late, assert_exact):
    def script(job):
        model, other = Branches(backwards=job.is_resumed), Branches(backwards=False)
        scale, shifts = torch.ones(4, requires_grad=True), {"x": torch.ones(4, requires_grad=True)}
        outside = torch.ones(4, requires_grad=True)
        parameters = [*model.parameters(), *other.parameters(), scale, shifts["x"], outside]
        parameters = parameters[::-1] if job.is_resumed else parameters
        optimizer = Adam([{"params": [p]} for p in parameters] if grouped else parameters, 0.01)
        early = {} if added_late else {"model": model}
        with job.run(optimizer=optimizer, other=other, scale=scale, shifts=shifts, **early) as run:
            run.add_state("model", model)
            job.train(run, lambda x: other(model(x)) * scale + shifts["x"], optimizer)
        return scale.tolist()

    assert_exact(script, [[4], [3, 5]])


def test_wrappers_on_either_side(assert_exact):
    accelerate = pytest.importorskip("accelerate")

    def script(job):
        bare = Branches(backwards=job.is_resumed)
        model = nn.DataParallel(torch.compile(bare, backend="eager")) if job.is_resumed else bare
        head = nn.Linear(4, 1)
        optimizer = accelerate.Accelerator(cpu=True).prepare(Adam(model.parameters(), 0.01))

        def top(epoch):
            if epoch == 1:
                optimizer.add_param_group({"params": head.parameters()})

        with job.run(model=model, head=head, optimizer=optimizer) as run:
            job.train(run, lambda x: head(bare(x)), optimizer, top=top)

    assert_exact(script, [[2, 4, 8]])


def test_lbfgs_keeps_its_flat_state_in_the_saved_order(assert_exact):
    def script(job):
        model = Branches(backwards=job.is_resumed)
        optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=2)

        def closure():
            optimizer.zero_grad()
            (loss := model(torch.eye(4)).square().mean()).backward()
            return loss

        with job.run(model=model, optimizer=optimizer) as run:
            for _ in run.train(range(6)):
                run.log({"loss": optimizer.step(closure)})

    assert_exact(script, [[3]])


def test_load_matches_by_name_too(start, tmp_path):
    def script(job):
        model = Branches(backwards=False)
        job.fit(model, optimizer := Adam(model.parameters()))
        return optimizer.state[model["b"].bias]["exp_avg"]

    expected = start(script)
    model = Branches(backwards=True)
    optimizer = Adam(reversed(list(model.parameters())))
    loaded = traincore.load(tmp_path / "run", {"model": model, "optimizer": optimizer})
    assert torch.equal(optimizer.state[model["b"].bias]["exp_avg"], expected)
    assert loaded.state["optimizer"].keys() == {"state", "param_groups"}
    loaded.restore({"optimizer": Adam(copy.deepcopy(model).parameters())})  # by order, as it can


@pytest.mark.parametrize(
    ("groups", "named"),
    [([[0]], "model.1.weight"), ([[0], [2]], "model.2.weight"), ([[0, 1]], "model.0.weight")],
)
def test_other_groups_than_the_script_had_are_refused(groups, named, start):
    def script(job, groups):
        model = three_layers()
        job.fit(model, Adam({"params": [model[i].weight for i in group]} for group in groups))

    start(lambda job: script(job, [[0], [1]]), 4)
    with pytest.raises(StateError, match=f"optimizer: .*{named}"):
        start(lambda job: script(job, groups))


class MasterWeights(torch.optim.Optimizer):
    """Keeps full-precision weights, whole numbers and text for each parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            first = {"master": p.float(), "counts": [torch.tensor(1000)], "rule": "plain"}
            state = self.state[p] = self.state[p] or first
            state["counts"][0] += 1
            assert state["rule"] == "plain"
            p.copy_(state["master"].sub_(p.grad.float(), alpha=10 / state["counts"][0].item()))


@pytest.mark.parametrize("kind", [NAdam, MasterWeights])
def test_state_keeps_the_dtype_that_it_was_saved_in(kind, assert_exact):
    def script(job):
        model = three_layers().bfloat16()
        job.fit(model, optimizer := kind(model.parameters()), dtype=torch.bfloat16)
        return repr(optimizer.state[model[0].weight])

    assert_exact(script, [[3], [4, 7]])


def test_state_follows_a_model_that_the_script_now_builds_in_another_dtype(start, caplog):
    def script(job):
        dtype = torch.bfloat16 if job.is_resumed else torch.float64
        model = three_layers().to(dtype)
        job.fit(model, optimizer := NAdam(model.parameters()), dtype=dtype)
        return optimizer.state[model[0].weight]

    start(script, 4)
    state = start(script)
    assert (state["exp_avg"].dtype, state["mu_product"].dtype) == (torch.bfloat16, torch.float32)
    assert "after the restore" not in caplog.text


def test_a_model_that_is_cast_inside_the_run(assert_exact):
    def script(job):
        model = three_layers()
        optimizer = Adam(model.parameters())
        with job.run(model=model, optimizer=optimizer) as run:
            job.train(run, model.double(), optimizer, dtype=torch.float64)

    assert_exact(script, [[3], [4, 7]])
