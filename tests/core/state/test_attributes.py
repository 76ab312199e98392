"""What the run changes in a module outside its `state_dict`: attributes and `requires_grad`."""

import collections
import enum
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD

import traincore


class Net(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
        self.head = nn.Linear(4, 1)
        self.temperature = 1.0
        vars(self).update(attributes)

    def forward(self, x):
        return self.head(self.extra(self.body(x))) / self.temperature

    def extra(self, hidden):
        return hidden


def fit(job, model, **options):
    job.fit(model, SGD(model.parameters(), 0.05), **options)
    return {key: value.tolist() for key, value in model.state_dict().items()}


def checkpoint_bytes(folder):
    return sum(file.stat().st_size for file in traincore.load(folder).path.iterdir())


@pytest.mark.parametrize(("when", "at"), [("top", 1), ("step", 4), ("end", 0)])
def test_numbers_that_change_once(when, at, assert_exact):
    def script(job):
        model = Net()

        def change(now):
            if now == at:
                model.body[2].p, model.body[1].momentum = 0.5, None
                model.temperature *= 2
                model.head.bias.requires_grad_(False)

        return fit(job, model, **{when: change})

    assert_exact(script)


def test_changes_at_each_top_of_which_one_is_taken_back_in_the_epoch(assert_exact):
    def script(job):
        model = Net()

        def top(_):
            model.temperature *= 1.1
            model.body[2].p = 0.5
            model.head.requires_grad_(False)

        def step(_):
            model.body[2].p = 0.1
            model.head.requires_grad_(True)

        return fit(job, model, top=top, step=step)

    assert_exact(script)


@pytest.mark.parametrize("own_loop", [False, True])
def test_changes_after_entry_that_training_takes_back(own_loop, assert_exact):
    def script(job):
        model = Net()
        optimizer = SGD(model.parameters(), 0.05)
        with job.run(model=model, optimizer=optimizer) as run:
            model.body.requires_grad_(False)
            model.body[2].p = 0.0
            model.temperature *= 2  # not taken back, and not to be applied twice
            for _ in range(4) if own_loop else run.epochs(4):
                for _ in run.train(range(3)):
                    if run.step == 3:
                        model.body.requires_grad_(True)
                        model.body[2].p = 0.1
                    (loss := model(torch.randn(6, 4)).square().mean()).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    run.log({"loss": loss})

    assert_exact(script)


def test_what_only_the_first_start_sets_up(assert_exact):
    def script(job):
        model = Net()
        optimizer = SGD(model.parameters(), 0.05)
        with job.run(model=model, optimizer=optimizer) as run:
            if not run.resumed:
                model.temperature = 3.0
                model.head.requires_grad_(False)
            job.train(run, model, optimizer)

    assert_exact(script, [[3], [2, 4, 7]])


def test_what_the_run_never_changed_stays_the_scripts(start):
    def script(job):
        model = Net(temperature=2.0 if job.is_resumed else 1.0, calls=0)
        model.head.requires_grad_(not job.is_resumed)
        optimizer = SGD(model.parameters(), 0.05)
        with job.run(model=model, optimizer=optimizer) as run:
            at_entry = model.calls
            model.body[2].p = 0.3 if job.is_resumed else 0.2
            job.train(run, model, optimizer, step=lambda step: setattr(model, "calls", step))
        return at_entry, model.temperature, model.body[2].p, model.head.weight.requires_grad

    start(script, 4)
    assert start(script) == (4, 2.0, 0.3, False)


class Remembering(Net):
    def __init__(self, settings):
        super().__init__(calls=0, mean=torch.zeros(4), last=None, array=np.zeros(2))
        self.register_buffer("queue", torch.zeros(4096, 4), persistent=False)
        self.register_buffer("peak", torch.zeros((), dtype=torch.int64))
        self.recent, self.settings = collections.deque(maxlen=2), settings
        self.alias = {"mean": self.body[1].running_mean}
        self.gain = torch.ones((), requires_grad=True)

    def extra(self, hidden):
        seen = hidden.detach()
        self.calls += 1
        self.mean.data += seen.mean(0)
        self.array += 1
        self.queue[self.calls] = seen[0]
        self.peak = torch.maximum(self.peak, seen.max())  # which makes it a float
        self.recent.append(seen.sum().item())
        self.settings["scale"] *= 1.01
        if not hasattr(self, "first"):
            self.register_buffer("first", seen[0], persistent=False)
        before, self.last = self.last, hidden
        total = self.calls + self.mean + self.array[0] + self.queue.sum(0) + sum(self.recent)
        total = total + self.peak + self.first + self.alias["mean"]
        return hidden * self.gain + 0.01 * (total + (0 if before is None else before.detach()))


def test_counters_tensors_buffers_and_containers(assert_exact):
    def script(job):
        model = Remembering(settings := {"scale": 1.0})
        mean = model.mean
        job.fit(model, SGD([*model.parameters(), model.gain], 0.05))
        assert model.mean is mean
        return settings, model.gain.item(), list(model.state_dict())

    assert_exact(script)


def test_larger_arrays_that_were_there_from_the_start(assert_exact):
    class Averaging(Net):
        def extra(self, hidden):
            self.replaced = self.replaced + hidden.detach().mean()
            self.written.data.add_(1)
            self.array += 1
            return hidden + (self.replaced[-1] + self.written[-1] + self.array[-1]) / 100

    def script(job):
        arrays = {"replaced": torch.zeros(9999), "written": torch.zeros(9999)}
        return fit(job, Averaging(**arrays, array=np.zeros(9999)))

    assert_exact(script, [[3, 5]])


def test_a_tensor_that_was_replaced_is_not_written_to(assert_exact):
    def script(job):
        model = Net(weights=(given := torch.ones(2)))
        fit(job, model, step=lambda n: n == 1 and setattr(model, "weights", torch.zeros(2)))
        return given.tolist(), model.weights.tolist()

    assert_exact(script, [[2, 4]])


def test_a_view_of_the_users_data_is_not_written_to(assert_exact):
    def script(job):
        model, data = Net(last=None), torch.arange(8.0).reshape(2, 4)
        top, step = (lambda _, row=row: setattr(model, "last", data[row]) for row in (0, 1))
        fit(job, model, top=top, step=step)
        return data.tolist()

    assert_exact(script, [[4]])


class Caching(Net):
    """Builds tables at first use, as rotary embeddings do, and keeps its latest activations."""

    def __init__(self, rows):
        super().__init__(rows=rows, n=0, is_ready=False, cos=None, sin=None, calls=0)

    def extra(self, hidden):
        if not self.is_ready or self.n != self.rows:
            self.cos, self.sin = torch.ones(self.rows, 4), torch.zeros(self.rows, 4)
            self.n, self.is_ready = self.rows, True
        self.calls += 1
        self.activations = hidden.detach().repeat(10_000, 1)
        return hidden * self.cos[0] + self.sin[0] + self.calls / 100


@pytest.mark.parametrize("rows", [20, 700, 100_000])  # both tables fit, one does, or none
def test_a_cache_is_saved_whole_or_not_at_all(rows, assert_exact):
    def script(job):
        model = Caching(rows)
        return fit(job, model, end=lambda _: setattr(model, "temperature", model.temperature * 2))

    assert_exact(script, [[3], [4, 8]])


def test_a_flag_that_says_that_a_child_was_made_is_not_restored_without_it(assert_exact):
    class Late(Net):
        def extra(self, hidden):
            if not self.is_built:
                self.squash, self.is_built = nn.Tanh(), True
            return self.squash(hidden)

    assert_exact(lambda job: fit(job, Late(is_built=False)), [[3, 5]])


def test_a_member_of_an_enum(assert_exact):
    phases = enum.Enum("Phase", "warm cool cold")

    def script(job):
        model, seen = Net(phase=phases.warm), []

        def top(epoch):
            model.phase = {1: phases.cool, 2: phases.cold}.get(epoch, model.phase)

        def step(number):
            model.temperature = model.phase.value
            seen.append(model.phase)
            model.phase = phases.warm if number == 7 else model.phase

        return fit(job, model, top=top, step=step), seen[-1]

    assert_exact(script)


def test_caches_do_not_make_a_checkpoint_grow(start, tmp_path):
    start(lambda job: fit(job, Net()), folder="plain")
    start(lambda job: fit(job, Caching(100_000)), folder="caching")
    assert checkpoint_bytes(tmp_path / "caching") < checkpoint_bytes(tmp_path / "plain") + 1000


class Hostile:
    def __eq__(self, other):
        raise AssertionError

    def __getattr__(self, name):
        raise AssertionError


def odd_values():
    (cycle := []).append(cycle)
    escaped = []
    torch.vmap(lambda x: escaped.append(x) or x)(torch.ones(2))
    with torch.inference_mode():
        inferred = torch.ones(2)
    return [
        *(weakref.proxy(nn.Identity()), [weakref.proxy(nn.Identity())]),
        *(cycle, escaped[0], inferred, Hostile(), [Hostile()], threading.Lock(), lambda: 0),
        *(torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.ones(1).expand(3)),
        *(torch.ones(2, dtype=torch.complex64).conj(), torch.ones(2).to(torch.float8_e5m2)),
        *(np.array([None]), np.array(["a"]), np.float32("nan"), np.broadcast_to(1, 3)),
        *(enum.Enum("Phase", "warm").warm, collections.defaultdict(lambda: 0), {(1, 2): {3}}),
        *(float("nan"), 10**5000, "\ud800", b"\0", torch.Size([1]), torch.float16, 1j),
    ]


def test_no_attribute_makes_a_save_or_a_resume_fail(assert_exact):
    def script(job):
        model = Net()
        model.holders = nn.ModuleList(nn.Identity() for _ in odd_values())

        def step(number):
            values = odd_values()
            for index, holder in enumerate(model.holders):
                vars(holder)["odd"] = values[(index + number // 3) % len(values)]

        step(0)
        return fit(job, model, step=step, top=lambda epoch: step(3 * epoch))

    assert_exact(script, [[1], [4, 8]])


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_layers_of_torch_that_keep_things_in_attributes(assert_exact):
    class Mixed(Net):
        def __init__(self):
            super().__init__()
            self.lazy, self.recurrent = nn.LazyLinear(4), nn.GRU(4, 4)
            self.normed = nn.utils.spectral_norm(nn.utils.weight_norm(nn.Linear(4, 4), "bias"))
            self.scripted = torch.jit.script(nn.Linear(4, 4))

        def extra(self, hidden):
            return self.scripted(self.normed(self.recurrent(self.lazy(hidden))[0]))

    assert_exact(lambda job: fit(job, Mixed()), [[3], [4, 8]])


@pytest.mark.parametrize(("when", "at"), [("top", {1, 2}), ("step", {4, 7}), ("end", {0, 2})])
def test_a_model_that_is_pruned_during_the_run(when, at, assert_exact):
    def script(job):
        model = Net()
        return fit(
            job, model, **{when: lambda now: now in at and trim(model.body[0], "weight", 0.2)}
        )

    trim = prune.l1_unstructured
    assert_exact(script)


def test_attributes_go_by_their_bare_names(assert_exact):
    def script(job):
        model = Net()
        wrapped = nn.DataParallel(model) if job.is_resumed else model
        fit(job, wrapped, end=lambda epoch: setattr(model.body[2], "p", epoch / 5))

    assert_exact(script, [[7]])
