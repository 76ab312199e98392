"""A step of the Lightning adapter beside one of the stock Trainer, with the same logs."""

import logging
import warnings
from functools import partial

import torch

from benchmarks.harness import compare, one_thread, quiet, seconds
from benchmarks.steps import five, peer_loggers

STEPS = 300


def fit(folder, *, is_stock, log_every_n_steps=1):
    """Five scalars go to CSV and TensorBoard, and one checkpoint is saved at the end."""
    import lightning.pytorch

    import traincore_lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(32, 1)

        def training_step(self, batch, index):
            loss = self.layer(batch).square().mean()
            self.log_dict(five(index) | {"loss": loss})
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    if is_stock:
        loggers = peer_loggers(folder, lightning.pytorch.loggers)
        make = partial(lightning.Trainer, logger=loggers, log_every_n_steps=log_every_n_steps)
    else:
        run = {"plugins": ["csv", "tensorboard", "checkpoint"], "strict": True}
        make = partial(traincore_lightning.Trainer, logger=False, traincore=run)
    trainer = make(
        default_root_dir=folder,
        accelerator="cpu",
        max_epochs=1,
        enable_checkpointing=is_stock,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(torch.randn(STEPS * 8, 32), 8, shuffle=True)
    return seconds(trainer.fit, Module(), loader) / STEPS * 1e6


def main():
    rivals = {
        "stock Trainer": partial(fit, is_stock=True),
        "traincore_lightning": partial(fit, is_stock=False),
        "stock Trainer, logging only every 50th step": partial(
            fit, is_stock=True, log_every_n_steps=50
        ),
    }
    with one_thread(), warnings.catch_warnings(action="ignore"), quiet():
        logging.disable(logging.INFO)
        compare("a Lightning step of a tiny model, with five scalars", "µs", rivals)
        logging.disable(logging.NOTSET)
