"""`traincore.attributes`: an ordinary object as state."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch

import traincore
from support.ranks import results, run_ranks
from traincore import StateError

Transition = collections.namedtuple("Transition", "state action next_state reward")


class Mode(enum.Enum):
    EXPLORE = 1
    EXPLOIT = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Episode:
    length: int
    last: np.ndarray


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Walk:
    """An environment with slots. It replaces its position, which starts as a shared constant."""

    __slots__ = ("__steps", "agent", "position", "rng")
    START = np.zeros(2, np.float32)

    def __init__(self, rng):
        self.rng, self.position, self.__steps = rng, self.START, 0

    def step(self, action):
        self.__steps += 1
        self.position = self.position + self.rng.normal(action, size=2).astype(np.float32)
        return torch.tensor(self.position), np.float32(self.__steps % 7)


class Agent:
    def __init__(self, capacity):
        self.net = torch.nn.Linear(2, 2)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.01)
        self.memory = collections.deque(maxlen=capacity)
        self.rng, self.sampler = np.random.default_rng(1), random.Random(2)
        self.env = Walk(self.rng)
        self.env.agent = self
        self.state, self.visits = torch.zeros(2), np.zeros(2, int)
        self.mode, self.episodes, self.warming_up = Mode.EXPLORE, [], True

    def act(self):
        action = int(self.rng.integers(2))
        state, reward = self.env.step(action)
        self.memory.append(Transition(self.state, action, state if reward else None, reward))
        self.state = state
        self.visits[action] += 1
        if not reward:
            self.episodes.append(Episode(len(self.memory), self.env.position))

    def learn(self, step):
        batch = self.sampler.sample(self.memory, 4)
        values = self.net(torch.stack([each.state for each in batch]))
        loss = (values - sum(float(each.reward) for each in batch)).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if step == 3:
            del self.warming_up
            self.mode, self.noise = Mode.EXPLOIT, torch.Generator().manual_seed(3)
        return loss + (torch.rand((), generator=self.noise) if step >= 3 else 0)


def described(value):
    """Equal for values of the same types and contents."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.shape, described(value.tolist())
    if isinstance(value, dict):
        return type(value), [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [described(item) for item in value]
    if isinstance(value, Thing):
        return described(vars(value))
    return (value.length, described(value.last)) if type(value) is Episode else (type(value), value)


def make_run(folder, **state):
    return traincore.Run(folder, state=state, plugins={"checkpoint": {"every_steps": 1}})


@pytest.fixture
def resumed(tmp_path, caplog):
    """Saves an object after `change`, and returns a new one that a resume has restored."""

    def resumed(make, change=lambda thing: None, fresh=None, **options):
        things = [make(), fresh or make()]
        for thing in things:
            with make_run(tmp_path, thing=traincore.attributes(thing, **options)) as run:
                for _ in run.steps(1):
                    change(thing)
        assert not caplog.messages
        return things[1]

    return resumed


@pytest.mark.parametrize("capacity", [20, 300], ids=["short", "stored by columns"])
def test_an_agent_resumes_exactly_and_in_place(tmp_path, caplog, capacity):
    def train(folder, kill=None):
        torch.manual_seed(0)
        agent = Agent(capacity)
        memory, visits, rng, env = agent.memory, agent.visits, agent.rng, agent.env
        state = {"agent": traincore.attributes(agent)}
        with contextlib.suppress(InterruptedError), make_run(folder, **state) as run:
            for _ in run.steps(8):
                if run.step == kill:
                    raise InterruptedError
                for _ in range(70):
                    agent.act()
                run.log({"loss": agent.learn(run.step)})
        assert env is agent.env
        assert env.agent is agent
        assert env.rng is rng is agent.rng
        flags = agent.mode, hasattr(agent, "warming_up")
        losses = [each.values for each in traincore.history(folder)]
        return described([memory, visits, agent.episodes, agent.net.weight, flags]), losses

    for kill in (2, 4, 7):
        train(tmp_path / "killed", kill)
    assert train(tmp_path / "killed") == train(tmp_path / "unbroken")
    assert not Walk.START.any()
    assert not caplog.messages


VALUES = {
    "records": lambda: [Transition(torch.ones(1), 1, None, 0.5), Episode(2, np.ones(2)), ()],
    "long records": lambda: [
        each
        for n in range(100)
        for each in (
            (np.full(2, n), (np.int8(n), torch.tensor(n), np.array(0.5)), {"n": [n]}),
            Episode(n, np.ones(n % 3)),
            Thing(n=torch.ones(2, 2).T),
            None,
        )
    ],
    "tables": lambda: [
        {Mode.EXPLORE: 1, Transition(1, 2, 3, 4): 2, "<kind>": 3},
        {(n, n): np.full(2, n) for n in range(300)},
        collections.Counter("aab"),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
    ],
    "others": lambda: [
        *({1, 2}, frozenset({(1, 2)}), bytearray(b"a"), range(3), 1j, np.dtype("u2")),
        *(torch.device("cpu"), torch.Size([1]), types.SimpleNamespace(a=1)),
        np.array([None, Transition(1, 2, 3, 4), 0], object),
    ],
}


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_a_value_that_appears_during_the_run_comes_back_with_its_types(resumed, make):
    thing = resumed(Thing, lambda thing: setattr(thing, "value", make()))
    assert described(thing.value) == described(make())


GENERATORS = {
    "numpy": (lambda: np.random.Generator(np.random.Philox(1)), lambda each: each.random()),
    "legacy": (lambda: np.random.RandomState(1), lambda each: each.randn()),
    "python": (lambda: random.Random(1), lambda each: each.gauss()),
    "torch": (torch.Generator, lambda each: torch.rand((), generator=each)),
}


@pytest.mark.parametrize(("make", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_generators_go_on_whether_they_were_there_or_not(resumed, make, draw):
    def change(thing):
        thing.late = make()
        draw(thing.late), draw(thing.first)

    fresh, expected = Thing(first=(first := make())), make()
    resumed(lambda: Thing(first=make()), change, fresh)
    draw(expected)
    assert draw(first) == draw(fresh.late) == draw(expected)


def test_values_are_shared_as_they_were_at_the_save(resumed):
    def make():
        return Thing(a=(array := np.zeros(2)), b=array, c=(items := []), d=items, e=[])

    def change(thing):
        thing.b, thing.d, thing.e = thing.a + 1, [1], thing.c
        frames = [np.full(2, n) for n in range(301)]
        thing.steps, thing.last = list(itertools.pairwise(frames)), frames[-1]

    thing = resumed(make, change)
    assert (thing.a.tolist(), thing.b.tolist(), thing.c, thing.d) == ([0, 0], [1, 1], [], [1])
    assert thing.e is thing.c
    assert thing.steps[0][1] is thing.steps[1][0]
    assert thing.last is thing.steps[-1][1]


def test_a_long_buffer_is_stored_as_a_few_tensors():
    steps = [Transition(torch.ones(3), n, torch.ones(3), 0.0) for n in range(1000)]
    state = traincore.attributes(Thing(memory=collections.deque(steps))).state_dict()
    assert [each.shape for each in state["<stacks>"]] == [(2000, 3)]


def test_a_table_keeps_its_factory_and_a_buffer_its_own_class(resumed):
    def make():
        record = collections.namedtuple("Record", "a b")
        return Thing(record=record, np=np, items=[], q=collections.defaultdict(lambda: np.zeros(2)))

    def change(thing):
        thing.items.append(thing.record(1, 2))
        thing.q[0, 1][1] = 5

    fresh = make()
    make()  # another class of the same name
    resumed(make, change, fresh)
    assert type(fresh.items[0]) is fresh.record
    assert (fresh.q[0, 1].tolist(), fresh.q["new"].tolist()) == ([0, 5], [0, 0])


def test_a_model_inside_keeps_its_mode(resumed):
    thing = resumed(lambda: Thing(nets=[torch.nn.Dropout()]), lambda thing: thing.nets[0].eval())
    assert not thing.nets[0].training


@pytest.mark.parametrize("options", [{"names": ["count"]}, {"exclude": ["rate", "env.lock"]}])
def test_only_the_chosen_attributes_are_kept(resumed, options):
    def make(rate=1):
        return Thing(count=0, rate=rate, env=Thing(lock=threading.Lock()))

    thing = resumed(make, lambda thing: setattr(thing, "count", 5), make(rate=2), **options)
    assert (thing.count, thing.rate, thing.env.lock.locked()) == (5, 2, False)


def test_an_attribute_that_is_new_in_the_script_keeps_its_value(resumed):
    assert vars(resumed(lambda: Thing(a=1), fresh=Thing(a=0, b=2))) == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    "value",
    [
        lambda: 0,
        threading.Lock(),
        functools.partial(max, 0),
        iter([1]),
        sys.__stdout__,
        logging.getLogger("any"),
        random.SystemRandom(),
        torch.utils.data.DataLoader([1]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_refused_by_name(value):
    message = rf"Thing.env.parts\[1\] cannot be stored: it is a {type(value).__name__}.*'env.parts'"
    with pytest.raises(StateError, match=message):
        traincore.attributes(Thing(env=Thing(parts=[0, value])))


def test_a_late_function_is_refused_at_the_save(resumed):
    with pytest.raises(StateError, match=r"Thing\.hook cannot be stored"):
        resumed(Thing, lambda thing: setattr(thing, "hook", print))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Thing(count=0), ["cuont"]), r"no attribute 'cuont'.*count"),
        ((Thing(), [1]), "must be a list of attributes' names"),
        ((collections.deque(),), "A deque is more than its attributes"),
        ((torch.nn.ReLU(),), "Put it in state as it is"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(StateError, match=message):
        traincore.attributes(*arguments)


def test_a_late_optimizer_must_be_built_by_the_script(resumed):
    def change(thing):
        thing.optimizer = torch.optim.SGD([torch.zeros(1)])

    with pytest.raises(StateError, match=r"Thing\.optimizer held a SGD.*before the run is entered"):
        resumed(Thing, change)


@pytest.mark.parametrize("name", [("wave", "Wave_write"), ("torch.optim.sgd", "SGD")])
def test_a_checkpoint_cannot_name_any_class(name):
    saved = traincore.attributes(Thing(part=Thing())).state_dict()
    saved["part"]["<class>"], modules = name, set(sys.modules)
    with pytest.raises(StateError, match="loading imports nothing"):
        traincore.attributes(Thing()).load_state_dict(saved)
    assert set(sys.modules) == modules


def test_loading_calls_no_constructor():
    class Counted:
        made = 0

        def __new__(cls):
            cls.made += 1
            return super().__new__(cls)

    saved = copy.deepcopy(traincore.attributes(Thing(part=Counted())).state_dict())
    traincore.attributes(thing := Thing()).load_state_dict(saved)
    assert (type(thing.part), Counted.made) == (Counted, 1)


def test_load_reads_the_attributes_with_no_run(resumed, tmp_path):
    resumed(lambda: Thing(count=0, seen=[]), lambda thing: vars(thing).update(count=3, seen=[1]))
    loaded = traincore.load(tmp_path, {"thing": traincore.attributes(thing := Thing())})
    assert vars(thing) == {"count": 3, "seen": [1]}
    assert loaded.state["thing"]["count"] == 3


def own_buffer(rank, folder, steps):
    buffer = Thing(seen=collections.deque(maxlen=3), rng=np.random.default_rng(rank))
    with make_run(folder, buffer=traincore.attributes(buffer)) as run:
        for _ in run.steps(steps):
            buffer.seen.append(Transition(rank, buffer.rng.random(), None, 0))
    return list(buffer.seen)


def test_each_rank_gets_its_own_attributes_back(tmp_path):
    results(run_ranks(2, own_buffer, tmp_path, 2))
    for rank, seen in enumerate(results(run_ranks(2, own_buffer, tmp_path, 3))):
        assert [each.action for each in seen] == list(np.random.default_rng(rank).random(3))


def test_the_top_of_a_resumed_epoch_draws_the_same_from_a_generator_inside(assert_exact):
    def script(job):
        sampler = Thing(source=Thing(rng=np.random.default_rng(0)))
        with job.run(sampler=traincore.attributes(sampler)) as run:
            for _ in run.epochs(4):
                scale = sampler.source.rng.random()
                for _ in run.train(range(3)):
                    run.log({"drawn": scale * sampler.source.rng.random()})

    assert_exact(script)
