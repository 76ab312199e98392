"""Fine-tune DistilGPT2 to write shipping reports. Preempt it at any time, and start it again."""

import argparse
import itertools
import math
import random

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import traincore

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default="runs/finetune")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--samples", type=int, default=96, help="how many to train on, up to 136")
parser.add_argument("--epochs", type=int, default=2)
arguments = parser.parse_args()
traincore.seed(0)

reports = [
    f"{area}: wind {wind} {force}, {weather}."
    for area, wind, force, weather in itertools.product(
        ["North Cape", "Gull Bank", "Outer Sound"],
        ["north", "east", "south", "west"],
        [3, 5, 7, 9],
        ["fair", "rain later", "fog patches"],
    )
]
random.shuffle(reports)

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(arguments.model)
model.requires_grad_(False)
model.transformer.h[-2:].requires_grad_(True)  # the top two blocks are enough, and suit a CPU


def collate(texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


def loss_fn(model, batch):
    predicted_tokens = batch["attention_mask"][:, 1:].sum()
    return {"loss": model(**batch).loss, "weight": predicted_tokens}


def complete(model, text):
    inputs = tokenizer(text, return_tensors="pt").to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=7, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0])


train = DataLoader(reports[8:][: arguments.samples], batch_size=4, shuffle=True, collate_fn=collate)
val = DataLoader(reports[:8], batch_size=8, collate_fn=collate)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
steps = arguments.epochs * math.ceil(len(train) / 2)  # two batches make a step
scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

with traincore.Run(
    arguments.folder,
    hparams={"model": arguments.model, "samples": arguments.samples},
    plugins={"console": {}, "csv": {}, "checkpoint": {"keep_last": 1}},
) as run:
    traincore.fit(
        run,
        model,
        optimizer,
        loss_fn,
        train,
        val,
        epochs=arguments.epochs,
        device="cuda" if torch.cuda.is_available() else "cpu",
        accumulate=2,
        clip_norm=1.0,
        scheduler=scheduler,
        schedule_on="step",
    )

print(f"Held-out loss: {run.metrics['val/loss']:.3f}")
print(traincore.predict(model, "Gull Bank:", complete))
