"""Train an autoencoder on handwritten digits, and watch its pictures in TensorBoard."""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, random_split

import traincore

folder = sys.argv[1] if len(sys.argv) > 1 else "runs/autoencoder"
traincore.seed(0)
torch.set_num_threads(1)  # more only slow a model this small

images = torch.tensor(load_digits().images, dtype=torch.float32).unsqueeze(1) / 16
train_set, val_set = random_split(images, [0.8, 0.2])
train_loader = DataLoader(train_set, batch_size=32, shuffle=True)
val_loader = DataLoader(val_set, batch_size=128)

encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
decoder = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.Sigmoid())
model = nn.Sequential(encoder, decoder, nn.Unflatten(1, (1, 8, 8)))
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)


def grid(originals, outputs):
    """Sixteen digits, each above its reconstruction, enlarged."""
    pairs = torch.cat([originals[:16], outputs[:16]], dim=2)
    pairs = nn.functional.interpolate(pairs, scale_factor=4)
    return traincore.Image(pairs, caption="Each digit above its reconstruction")


with traincore.Run(
    folder,
    state={"model": model, "optimizer": optimizer},
    plugins=["console", "checkpoint", "tensorboard"],
) as run:
    for _ in run.epochs(10):
        for x in run.train(train_loader):
            output = model(x)
            loss = nn.functional.mse_loss(output, x)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log({"loss": loss})
            if run.step % 100 == 0:
                run.log({"reconstructions": grid(x, output)})
        with torch.no_grad():
            for x in run.evaluate(val_loader):
                output = model(x)
                run.log({"loss": nn.functional.mse_loss(output, x)}, weight=len(x))
                if run.batch == 0:
                    run.log({"reconstructions": grid(x, output)})

print(f"Held-out error: {run.metrics['val/loss']:.4f}")
print(f"To see the pictures: tensorboard --logdir {run.folder}")
