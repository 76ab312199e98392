"""Train a DQN to walk to the end of a slippery corridor, from a replay buffer."""

import copy
import sys

import torch
from torch import nn

import traincore

folder = sys.argv[1] if len(sys.argv) > 1 else "runs/dqn"
traincore.seed(0)
torch.set_num_threads(1)  # more only slow a model this small

CELLS, STEPS, BATCH = 6, 1500, 16


class Corridor:
    """Action 0 goes left and 1 goes right, but one move in ten slips the other way."""

    def __init__(self):
        self.cell = 0

    def observe(self):
        return torch.eye(CELLS)[self.cell]

    def step(self, action):
        """Returns the reward, and whether the episode is over."""
        goes_right = (action == 1) != (torch.rand(()).item() < 0.1)
        self.cell = max(self.cell + (1 if goes_right else -1), 0)
        if self.cell < CELLS - 1:
            return -0.01, False
        self.cell = 0
        return 1.0, True


class ReplayBuffer:
    """The latest transitions, each as one row."""

    def __init__(self, capacity):
        self.rows = torch.zeros(capacity, 2 * CELLS + 3)
        self.added = 0

    def add(self, before, after, *numbers):
        self.rows[self.added % len(self.rows)] = torch.cat([before, after, torch.tensor(numbers)])
        self.added += 1

    def sample(self, count):
        rows = self.rows[torch.randint(min(self.added, len(self.rows)), (count,))]
        return rows.split([CELLS, CELLS, 1, 1, 1], dim=1)


def learn(before, after, action, reward, done):
    with torch.no_grad():
        wanted = reward + 0.9 * (1 - done) * target(after).amax(dim=1, keepdim=True)
    loss = nn.functional.smooth_l1_loss(network(before).gather(1, action.long()), wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


network = nn.Sequential(nn.Linear(CELLS, 32), nn.ReLU(), nn.Linear(32, 2))
target = copy.deepcopy(network)
optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
corridor, buffer = Corridor(), ReplayBuffer(1000)
state = {"network": network, "optimizer": optimizer}
# These carry over from step to step too.
state |= {"target": target}
state |= {"corridor": traincore.attributes(corridor), "buffer": traincore.attributes(buffer)}

with traincore.Run(folder, state=state) as run:
    for step in run.steps(STEPS):
        before = corridor.observe()
        explores = torch.rand(()) < max(1 - 2 * step / STEPS, 0.05)
        action = int(torch.randint(2, ()) if explores else network(before).argmax())
        reward, done = corridor.step(action)
        buffer.add(before, corridor.observe(), action, reward, done)
        run.log({"reward": reward})
        if step >= BATCH:
            run.log({"loss": learn(*buffer.sample(BATCH))})
        if step % 25 == 0:
            target.load_state_dict(network.state_dict())

policy = network(torch.eye(CELLS)[:-1]).argmax(dim=1)
print("The move in each cell:", *("right" if action else "left" for action in policy))
