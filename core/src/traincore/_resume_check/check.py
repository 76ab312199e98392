"""On every rank: deciding which steps to fingerprint, and taking the fingerprints."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from traincore._ranks.base import SingleProcess
from traincore._resume_check.batches import batch_checksum
from traincore._resume_check.fingerprints import Fingerprint, generator_checksums, learning_rates
from traincore._resume_check.verifier import Verifier
from traincore._resume_check.weights import WeightSample, WeightSampler
from traincore._state.registry import StateRegistry
from traincore._types.position import Position
from traincore._utils.messages import describe, warn


class ResumeCheck:
    """Fingerprints steps 1, 2, 4... after each save, and the steps that a resume redoes.

    The loop calls `begin_step` and `end_step` only from `next_step` on.
    """

    def __init__(
        self,
        position: Position,
        registry: StateRegistry,
        ranks: SingleProcess,
        verifier: Verifier | None,
    ) -> None:
        """Only rank 0 has a verifier. The other ranks send it their fingerprints."""
        self.next_step = math.inf
        self._position = position
        self._registry = registry
        self._ranks = ranks
        self._verifier = verifier
        self._sampler = WeightSampler(registry.state)
        self._saved_at: int | None = None
        self._redone: set[int] = set()
        self._needs_start = self._has_failed = self._is_warned = False
        self._batch: dict[str, Any] = {}
        self._waiting: deque[tuple[Fingerprint, WeightSample, bool]] = deque()
        ranks.listen("fingerprint", lambda _, message: self._deliver(*message))

    def expect(self, steps: Iterable[int]) -> None:
        """Also fingerprint these steps, which the attempt before the restart did."""
        self._redone = set(steps)
        self._needs_start = bool(self._redone)
        self._schedule()

    def note_checkpoint(self) -> None:
        self._saved_at = self._position.step
        if self._verifier is not None:
            self._verifier.note_checkpoint()
        self._schedule()

    def begin_pass(self) -> None:
        if self._needs_start:
            self._needs_start = False
            with self._never_failing():
                self._take(is_start=True)

    def begin_step(self, batch: object, group_size: int) -> None:
        """Comes before the loop's body, which may change the batch in place."""
        if self._is_due(self._position.step):
            with self._never_failing():
                self._batch = {"batch": batch_checksum(batch), "group_size": group_size}

    def end_step(self, *, is_warned: bool) -> None:
        """`is_warned` tells that the user has already heard why this resume may not be exact."""
        self._is_warned = is_warned
        with self._never_failing():
            if self._is_due(self._position.step):
                self._take(is_start=False)
            self._send(wait=False)
        self._schedule()

    def flush(self) -> None:
        """Send the fingerprints that still wait for their device."""
        with self._never_failing():
            self._send(wait=True)

    def release(self) -> None:
        """Let go of the modules that are sampled."""
        self._sampler = WeightSampler({})

    def _is_due(self, step: int) -> bool:
        return self._first_due_after(step - 1) == step

    def _first_due_after(self, step: int) -> float:
        due = [redone for redone in self._redone if redone > step]
        if self._saved_at is not None:
            due.append(self._saved_at + (1 << (step - self._saved_at).bit_length()))
        return min(due, default=math.inf)

    def _schedule(self) -> None:
        step = self._position.step
        self.next_step = step + 1 if self._waiting else self._first_due_after(step)
        if self._has_failed:
            self.next_step = math.inf

    def _take(self, *, is_start: bool) -> None:
        sample = self._sampler.sample()
        fingerprint = Fingerprint(
            step=self._position.step,
            rank=self._ranks.rank,
            generators=generator_checksums(self._registry),
            rates=learning_rates(self._registry.state),
            is_deterministic=sample.is_on_cpu or _demands_determinism(),
            **self._batch,
        )
        self._batch = {}
        self._waiting.append((fingerprint, sample, is_start))

    def _send(self, *, wait: bool) -> None:
        while self._waiting and (wait or self._waiting[0][1].is_ready()):
            fingerprint, sample, is_start = self._waiting.popleft()
            fingerprint.add_weights(sample)
            is_warned = bool(self._registry.unrestored) if is_start else self._is_warned
            message = fingerprint, is_start, is_warned
            if self._verifier is None:
                self._ranks.post("fingerprint", message, to_all=False)
            else:
                self._deliver(*message)

    def _deliver(self, fingerprint: Fingerprint, is_start: bool, is_warned: bool) -> None:
        assert self._verifier is not None
        with self._never_failing():
            if is_start:
                self._verifier.start(fingerprint, is_restored=not is_warned)
            else:
                self._verifier.add(fingerprint, is_warned=is_warned)

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                warn(f"resumes cannot be checked from here on ({describe(error)}).")
            self._has_failed = True
            self._waiting.clear()


def _demands_determinism() -> bool:
    warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not warns_only
