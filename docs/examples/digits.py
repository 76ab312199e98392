"""Classify scikit-learn's handwritten digits. Kill it whenever you like, and start it again."""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import traincore

EPOCHS = 15
folder = sys.argv[1] if len(sys.argv) > 1 else "runs/digits"
torch.manual_seed(0)
torch.set_num_threads(1)  # more only slow a model this small

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
train_set, val_set = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
train_loader = DataLoader(train_set, batch_size=32, shuffle=True)
val_loader = DataLoader(val_set, batch_size=128)

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, stride=2, padding=1),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.3),
    nn.Linear(32 * 4 * 4, 10),
)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

with traincore.Run(
    folder,
    state={"model": model, "optimizer": optimizer, "scheduler": scheduler},
    hparams={"lr": 1e-2, "batch_size": 32},
    plugins={
        "console": {},
        "csv": {},
        "checkpoint": {"every_steps": 100, "monitor": "val/accuracy", "mode": "max"},
    },
) as run:
    for _ in run.epochs(EPOCHS):
        model.train()
        for x, y in run.train(train_loader):
            loss = criterion(model(x + 0.1 * torch.randn_like(x)), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log({"loss": loss})
        model.eval()
        with torch.no_grad():
            for x, y in run.evaluate(val_loader):
                logits = model(x)
                accuracy = (logits.argmax(1) == y).float().mean()
                run.log({"loss": criterion(logits, y), "accuracy": accuracy}, weight=len(y))
        scheduler.step()

print(f"Held-out accuracy: {run.metrics['val/accuracy']:.1%}")
print(f"Logs: {run.folder / 'metrics.csv'}")
print(f"Checkpoints: {run.folder / 'checkpoints'}")
