"""Train a character model on one long text, carrying its hidden state from batch to batch."""

import sys

import torch
from torch import nn

import traincore

folder = sys.argv[1] if len(sys.argv) > 1 else "runs/recurrent"
traincore.seed(0)
torch.set_num_threads(1)  # more only slow a model this small

STREAMS, LENGTH, WIDTH = 8, 24, 64
text = "".join(f"{a} plus {b} is {a + b}. " for a, b in torch.randint(6, (640, 2)).tolist())
alphabet = sorted(set(text))
codes = torch.tensor([alphabet.index(letter) for letter in text])


def batches_of(codes):
    """Each row of a batch goes on where the same row of the batch before it ended."""
    rows = codes[: len(codes) // STREAMS * STREAMS].view(STREAMS, -1)
    return list(zip(rows[:, :-1].split(LENGTH, 1), rows[:, 1:].split(LENGTH, 1), strict=True))


class CharacterModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(alphabet), WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, len(alphabet))

    def forward(self, x, y, hidden):
        outputs, hidden = self.gru(self.embedding(x), hidden)
        return nn.functional.cross_entropy(self.head(outputs).transpose(1, 2), y), hidden.detach()


train_batches, val_batches = batches_of(codes[:-1000]), batches_of(codes[-1000:])
model = CharacterModel()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
# A plain variable would be lost in a kill. A dict in `state` is saved and restored.
carried = {}

with traincore.Run(
    folder, state={"model": model, "optimizer": optimizer, "carried": carried}
) as run:
    for _ in run.epochs(5):
        carried["hidden"] = torch.zeros(1, STREAMS, WIDTH)  # a resume in mid-epoch undoes this
        for x, y in run.train(train_batches):
            loss, carried["hidden"] = model(x, y, carried["hidden"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log({"loss": loss})
        val_hidden = torch.zeros(1, STREAMS, WIDTH)  # an evaluation is always run whole
        with torch.no_grad():
            for x, y in run.evaluate(val_batches):
                loss, val_hidden = model(x, y, val_hidden)
                run.log({"loss": loss}, weight=y.numel())

print(f"Held-out loss for each character: {run.metrics['val/loss']:.3f}")
