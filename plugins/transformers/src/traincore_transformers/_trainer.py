"""The classes that a script uses."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from traincore import ConfigError, Run
from traincore_transformers._compat import PrivateOverrides, check_transformers
from traincore_transformers._run_arguments import checked, resume_argument
from traincore_transformers._training import Training
from traincore_transformers._unsupported import check_settings


class TraincoreMixin(PrivateOverrides):
    """Gives a subclass of `transformers.Trainer` traincore's exact resume and logs.

    Name it first, as in `class Trainer(TraincoreMixin, SFTTrainer)`.

    Args:
        traincore: Arguments for the `traincore.Run`, whose folder is `output_dir`.
    """

    def __init__(
        self, *args: Any, traincore: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        check_transformers()
        self.traincore = checked({} if traincore is None else traincore)
        """The arguments for the run. They are read at each call of `train`."""
        self._training = Training(self, self.traincore)
        super().__init__(*args, **kwargs)

    @property
    def traincore_run(self) -> Run | None:
        """The run of the latest call of `train`. It is open until that call returns."""
        return getattr(self._training, "run", None)

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> TrainOutput:
        """Train, from the newest checkpoint in `output_dir` if there is one."""
        if trial is not None or self.hp_search_backend is not None:
            raise ConfigError(
                "traincore cannot train inside hyperparameter_search. Use transformers.Trainer for "
                "the search, or make a Trainer with its own output_dir for each trial."
            )
        if type(self).get_resumed_dataloader is not PrivateOverrides.get_resumed_dataloader:
            raise ConfigError(
                f"{type(self).__name__} overrides get_resumed_dataloader, but the run finds the "
                "loader's position itself, so batches would be skipped twice. Remove the override."
            )
        check_settings(self)
        given = {"resume": resume_argument(resume_from_checkpoint), **checked(self.traincore)}
        if self._training.has_saved_own_optimizer():
            self.optimizer = None  # or the run would take its used rates for new settings
        self._training = Training(self, given)
        with self._training:
            return super().train(None, None, *args, **kwargs)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """End the run's step, fetch the batches of the next, and begin it."""
        if not self._training.is_open:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        loop = self._training.loop
        if not loop.end_step():
            return [], None
        batches, item_count = super().get_batch_samples(epoch_iterator, num_batches, device)
        loop.begin_step(batches, num_batches)
        return batches, item_count

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as usual, and during `train` also to the run."""
        training, known = self._training, len(self.state.log_history)
        while training.corrections:
            logs.update([training.corrections.popitem()])
        super().log(logs, *args, **kwargs)
        if training.is_open:  # `log_history` also has what a base class added to the logs
            for entry in self.state.log_history[known : known + 1]:
                training.run.log(training.evaluations.take(entry))

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **kwargs: Any,
    ) -> dict[str, float]:
        """Evaluate as usual. During `train`, the results are an evaluation of the run."""
        evaluate = partial(
            super().evaluate,
            eval_dataset=eval_dataset,
            ignore_keys=ignore_keys,
            metric_key_prefix=metric_key_prefix,
            **kwargs,
        )
        if not self._training.is_open:
            return evaluate()
        return self._training.evaluations.record(metric_key_prefix, evaluate)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Run the loop as usual, on a loader whose workers the run can restore."""
        if self._training.is_open:
            name = kwargs.get("metric_key_prefix", "eval")
            dataloader = self._training.evaluations.loader(name, dataloader)
        return super().evaluation_loop(dataloader, *args, **kwargs)


class Trainer(TraincoreMixin):
    """`transformers.Trainer`, whose `train` resumes by itself in `output_dir`."""


class Seq2SeqTrainer(TraincoreMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, whose `train` resumes by itself in `output_dir`."""
