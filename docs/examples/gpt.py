"""Train a small GPT on the characters of Python's own manual, in a loop that counts steps."""

import argparse
import math
from pydoc_data.topics import topics

import torch
from torch import nn

import traincore

CONTEXT, BATCH_SIZE = 64, 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default="runs/gpt")
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--every", type=int, default=100, help="steps between evaluations and saves")
parser.add_argument("--width", type=int, default=96)
parser.add_argument("--lr", type=float, default=1e-2)
args = parser.parse_args()

traincore.seed(0)
torch.set_num_threads(1)  # more only slow a model this small

text = " ".join(" ".join(topics.values()).split())
alphabet = sorted(set(text))
numbers = {character: number for number, character in enumerate(alphabet)}
tokens = torch.tensor([numbers[character] for character in text])
held_out = 4 * BATCH_SIZE * (CONTEXT + 1)
train_windows = tokens[:-held_out].unfold(0, CONTEXT + 1, 1)
val_batches = tokens[-held_out:].view(-1, BATCH_SIZE, CONTEXT + 1)


class GPT(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.characters = nn.Embedding(len(alphabet), width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.05, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(alphabet)))

    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.characters(tokens) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def loss_fn(model, windows):
    return nn.functional.cross_entropy(model(windows[:, :-1]).transpose(1, 2), windows[:, 1:])


def learning_rate(index):
    """A warm-up, then a cosine. It depends only on the step, so there is no scheduler to save."""
    warm_up = min((index + 1) / (0.05 * args.steps), 1)
    return args.lr * warm_up * (0.55 + 0.45 * math.cos(math.pi * index / args.steps))


@torch.no_grad()
def continued(prompt, length):
    written = [numbers[character] for character in prompt]
    for _ in range(length):
        logits = model(torch.tensor([written[-CONTEXT:]]))[0, -1]
        written.append(torch.multinomial((logits / 0.7).softmax(0), 1).item())
    return "".join(alphabet[number] for number in written)


model = GPT(args.width)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

with traincore.Run(
    args.folder,
    state={"model": model, "optimizer": optimizer},
    hparams={"width": args.width, "lr": args.lr},
    extra_plugins={"checkpoint": {"every_steps": args.every, "monitor": "val/loss"}},
) as run:
    for index in run.steps(args.steps):
        optimizer.param_groups[0]["lr"] = rate = learning_rate(index)
        loss = loss_fn(model, train_windows[torch.randint(len(train_windows), (BATCH_SIZE,))])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        run.log({"loss": loss, "lr": rate})
        if run.step % args.every == 0:
            traincore.evaluate(model, loss_fn, val_batches, run=run, name="val")

model.eval()
print(continued("The function ", 200))
