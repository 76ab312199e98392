"""Two learning rates and three seeds on handwritten digits. Start it again to finish the sweep."""

import argparse
import os
import signal

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import traincore

EPOCHS = 30
TRAIN_SIZE = 320  # so few that a model soon overfits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kill", metavar="RUN", help="send SIGKILL in the middle of this run")
arguments = parser.parse_args()
torch.set_num_threads(1)  # more only slow a model this small
images, labels = load_digits(return_X_y=True)
images, labels = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)
train_set = TensorDataset(images[:TRAIN_SIZE], labels[:TRAIN_SIZE])
val_batches = [(images[TRAIN_SIZE:], labels[TRAIN_SIZE:])]


def train(lr, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    loader = DataLoader(train_set, batch_size=32, shuffle=True)
    with traincore.Run(
        f"runs/sweep/lr{lr}-seed{seed}",
        state={"model": model, "optimizer": optimizer},
        hparams={"lr": lr, "seed": seed},
        plugins={"console": {}, "checkpoint": {"monitor": "val/loss"}},
    ) as run:
        for _ in run.epochs(EPOCHS):
            for x, y in run.train(loader):
                loss = nn.functional.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log({"loss": loss})
                run.log({"samples": len(y)}, reduce="sum")
                if run.folder.name == arguments.kill and run.step == 155:
                    os.kill(os.getpid(), signal.SIGKILL)
            with torch.no_grad():
                for x, y in run.evaluate(val_batches):
                    logits = model(x)
                    accuracy = (logits.argmax(1) == y).float().mean()
                    run.log({"loss": nn.functional.cross_entropy(logits, y), "acc": accuracy})


for lr in 0.002, 0.01:
    for seed in range(3):
        train(lr, seed)
