"""A step of our Hugging Face Trainer, beside one of the stock Trainer with the same logs."""

import os
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import compare, one_thread, quiet

STEPS = 200


def milliseconds_a_step(folder, *, kind, logging_steps):
    """Each rival shows its progress and writes TensorBoard events. Only the steps are timed."""
    import transformers

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step in (10, STEPS - 1):
                times.append(time.perf_counter())

    transformers.set_seed(0)
    sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 16}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    is_stock = kind is transformers.Trainer
    trainer = kind(
        model=transformers.GPT2LMHeadModel(config),
        args=transformers.TrainingArguments(
            str(folder),
            per_device_train_batch_size=2,
            num_train_epochs=1,
            logging_steps=logging_steps,
            save_strategy="no",
            report_to="tensorboard" if is_stock else "none",
            use_cpu=True,
        ),
        train_dataset=[{"input_ids": x, "labels": x} for x in torch.randint(16, (2 * STEPS, 8))],
        callbacks=[Clock()],
        **(
            {} if is_stock else {"traincore": {"plugins": ["console", "tensorboard", "checkpoint"]}}
        ),
    )
    with quiet(), Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        trainer.train()
    return (times[1] - times[0]) / (STEPS - 11) * 1e3


def main():
    import transformers

    import traincore_transformers

    kinds = {"stock": transformers.Trainer, "traincore": traincore_transformers.Trainer}
    with one_thread():
        for logging_steps in (1, 50):
            rivals = {
                name: partial(milliseconds_a_step, kind=kind, logging_steps=logging_steps)
                for name, kind in kinds.items()
            }
            compare(f"a step of the Trainer, logging_steps={logging_steps}", "ms", rivals)
