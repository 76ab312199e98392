"""A tiny classifier. Its noise comes from a generator of its own, never from a global one."""

from collections.abc import Iterable

import torch
from torch import nn

from traincore._run.run import Run
from traincore._state import generators

_BATCHES, _BATCH_SIZE, _FEATURES = 5, 8, 4

Batch = tuple[torch.Tensor, torch.Tensor]


class Job:
    """A tiny classifier with its data, which gives the same numbers each time."""

    def __init__(self) -> None:
        self._noise = torch.Generator().manual_seed(0)
        with generators.undisturbed():
            self.model = nn.Sequential(nn.Linear(_FEATURES, 8), nn.Tanh(), nn.Linear(8, 2))
            self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        for parameter in self.model.parameters():
            nn.init.normal_(parameter, std=0.3, generator=self._noise)
        self.train_batches = [self._batch() for _ in range(_BATCHES)]
        self.val_batches = [self._batch() for _ in range(2)]
        self.state = {"model": self.model, "optimizer": self._optimizer, "noise": self._noise}

    def step(self, run: Run, batch: Batch) -> None:
        inputs, targets = batch
        noisy = inputs + 0.1 * torch.randn(inputs.shape, generator=self._noise)
        loss = self._loss(run, noisy, targets)
        self._optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        self._optimizer.step()
        run.log({"loss": loss})

    def evaluate(self, run: Run, batches: Iterable[Batch]) -> None:
        with torch.no_grad():
            for inputs, targets in batches:
                loss = self._loss(run, inputs, targets)
                accuracy = (run.outputs["logits"].argmax(1) == targets).float().mean()
                run.log({"loss": loss, "accuracy": accuracy}, weight=len(targets))

    def _loss(self, run: Run, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.model(inputs)
        run.outputs.update(logits=logits, targets=targets)
        return nn.functional.cross_entropy(logits, targets)

    def _batch(self) -> Batch:
        inputs = torch.randn(_BATCH_SIZE, _FEATURES, generator=self._noise)
        return inputs, (inputs.sum(1) > 0).long()
