"""Feed `fit`, and then a loop of your own, from an NVIDIA DALI pipeline on the CPU."""

import sys
from pathlib import Path

import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import traincore

EPOCHS = 12
folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/dali")
torch.set_num_threads(1)  # more only slow a model this small


def write_images():
    """DALI reads files, a folder for each class. Every fifth digit is held out."""
    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / "images" / ("train" if index % 5 else "val") / str(label) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype("uint8")).save(path)


@pipeline_def(batch_size=32, num_threads=1, device_id=None)
def digits_pipeline(split):
    files, labels = fn.readers.file(
        file_root=str(folder / "images" / split),
        random_shuffle=split == "train",
        initial_fill=2048,
        pad_last_batch=True,
        name="reader",
    )
    images = fn.resize(fn.decoders.image(files, output_type=types.GRAY), size=(16, 16))
    if split == "train":
        angle = fn.random.uniform(range=(-10, 10))
        images = fn.rotate(images, angle=angle, keep_size=True, fill_value=0)
    return fn.crop_mirror_normalize(images, std=[255.0], output_layout="CHW"), labels


def dali_iterator(split, seed=0):
    return DALIGenericIterator(
        digits_pipeline(split, seed=seed),
        ["images", "labels"],
        reader_name="reader",
        auto_reset=True,
        last_batch_policy=LastBatchPolicy.PARTIAL,
    )


class Seeded:
    """DALI keeps its generators to itself. A new pipeline for each pass makes a resume exact."""

    def __init__(self, split, seed=0):
        self.split, self.seed = split, seed

    def __iter__(self):
        return iter(dali_iterator(self.split, self.seed))


def build():
    traincore.seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    return model, torch.optim.AdamW(model.parameters(), lr=5e-3)


def loss_fn(model, batch):
    [data] = batch  # DALI yields a dict for each pipeline
    logits, labels = model(data["images"]), data["labels"].squeeze(1).long()
    return {"loss": nn.functional.cross_entropy(logits, labels), "preds": logits, "target": labels}


def with_fit():
    model, optimizer = build()
    train, val = dali_iterator("train"), dali_iterator("val")
    metrics = {"accuracy": MulticlassAccuracy(10, average="micro")}
    with traincore.Run(folder / "fit") as run:
        traincore.fit(run, model, optimizer, loss_fn, train, val, epochs=EPOCHS, metrics=metrics)
    return run.metrics["val/accuracy"]


def by_hand():
    model, optimizer = build()
    with traincore.Run(folder / "by-hand", state={"model": model, "optimizer": optimizer}) as run:
        for epoch in run.epochs(EPOCHS):
            for batch in run.train(Seeded("train", seed=epoch)):
                loss = loss_fn(model, batch)["loss"]
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log({"loss": loss})
            with torch.no_grad():
                for batch in run.evaluate(Seeded("val")):
                    result = loss_fn(model, batch)
                    is_right = result["preds"].argmax(1) == result["target"]
                    run.log({"accuracy": is_right.float().mean()}, weight=len(is_right))
    return run.metrics["val/accuracy"]


if __name__ == "__main__":
    write_images()
    print(f"Accuracy with fit: {with_fit():.1%}")
    print(f"Accuracy by hand: {by_hand():.1%}")
