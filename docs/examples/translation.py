"""Translate numbers from English to German, then use the model from its checkpoint alone.

python translation.py train runs/translation
python translation.py test runs/translation
python translation.py prompt runs/translation
"""

import argparse
import random
from contextlib import suppress
from pathlib import Path

import sacrebleu
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

import traincore

PAD, START, END, UNKNOWN = range(4)
LONGEST = 10

WORDS = {
    1: ("one", "ein"), 2: ("two", "zwei"), 3: ("three", "drei"), 4: ("four", "vier"),
    5: ("five", "fünf"), 6: ("six", "sechs"), 7: ("seven", "sieben"), 8: ("eight", "acht"),
    9: ("nine", "neun"), 10: ("ten", "zehn"), 11: ("eleven", "elf"), 12: ("twelve", "zwölf"),
    13: ("thirteen", "dreizehn"), 14: ("fourteen", "vierzehn"), 15: ("fifteen", "fünfzehn"),
    16: ("sixteen", "sechzehn"), 17: ("seventeen", "siebzehn"), 18: ("eighteen", "achtzehn"),
    19: ("nineteen", "neunzehn"), 20: ("twenty", "zwanzig"), 30: ("thirty", "dreißig"),
    40: ("forty", "vierzig"), 50: ("fifty", "fünfzig"), 60: ("sixty", "sechzig"),
    70: ("seventy", "siebzig"), 80: ("eighty", "achtzig"), 90: ("ninety", "neunzig"),
}  # fmt: skip


def spell(number):
    """A number below 10,000 in both languages. German says the units first; its parts are split."""
    pairs = []
    for size, english, german in ((1000, "thousand", "tausend"), (100, "hundred", "hundert")):
        count, number = divmod(number, size)
        if count:
            pairs += [WORDS[count], (english, german)]
    if number in WORDS:
        pairs.append(("one", "eins") if number == 1 else WORDS[number])
    elif number:
        tens, units = WORDS[number - number % 10], WORDS[number % 10]
        pairs.append((f"{tens[0]} {units[0]}", f"{units[1]} und {tens[1]}"))
    return tuple(" ".join(words) for words in zip(*pairs, strict=True))


def make_splits():
    pairs = [spell(number) for number in random.Random(0).sample(range(1, 10_000), 3400)]
    return {"train": pairs[:3000], "val": pairs[3000:3200], "test": pairs[3200:]}


class Translator(nn.Module):
    """A GRU encoder and decoder, with attention."""

    def __init__(self, vocabulary, width):
        super().__init__()
        self.vocabulary = vocabulary
        self.embedding = nn.Embedding(len(vocabulary), width)
        self.encoder = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(2 * width, len(vocabulary)))

    def tokens(self, sentence):
        words = (self.vocabulary.get(word, UNKNOWN) for word in sentence.lower().split())
        return torch.tensor([START, *words, END])

    def encode(self, sentences):
        packed = pack_sequence([self.tokens(each) for each in sentences], enforce_sorted=False)
        memory, state = self.encoder(packed._replace(data=self.embedding(packed.data)))
        memory, lengths = pad_packed_sequence(memory, batch_first=True)
        mask = torch.arange(memory.size(1)) < lengths[:, None, None]
        return memory, mask, torch.cat([*state], dim=1)[None]

    def decode(self, tokens, memory, mask, state):
        queries, state = self.decoder(self.embedding(tokens), state)
        context = nn.functional.scaled_dot_product_attention(queries, memory, memory, mask)
        return self.head(torch.cat([queries, context], dim=2)), state

    def forward(self, sentences):
        """Translate, taking the likeliest word each time."""
        memory, mask, state = self.encode(sentences)
        tokens = [torch.full((len(sentences), 1), START)]
        for _ in range(LONGEST):
            logits, state = self.decode(tokens[-1], memory, mask, state)
            tokens.append(logits.argmax(2))
        words = list(self.vocabulary)
        rows = ([*row, END] for row in torch.cat(tokens[1:], dim=1).tolist())
        return [" ".join(words[token] for token in row[: row.index(END)]) for row in rows]


def loss_fn(model, batch):
    sources, targets = batch
    tokens = pad_sequence([model.tokens(each) for each in targets], batch_first=True)
    logits, _ = model.decode(tokens[:, :-1], *model.encode(sources))
    loss = nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=PAD)
    result = {"loss": loss, "weight": (tokens[:, 1:] != PAD).sum()}  # the loss is a mean per token
    if not model.training:
        result |= {"preds": model(sources), "target": targets}  # these go to run.outputs
    return result


def translate(model, sentences):
    return model(sentences)


class Bleu:
    """A plugin. The mean of each batch's BLEU is not the corpus's, so it gathers the whole pass."""

    @traincore.hookimpl
    def on_evaluation_start(self):
        self.guesses, self.references = [], []

    @traincore.hookimpl
    def on_batch_end(self, run):
        if "target" in run.outputs:
            self.guesses += run.outputs["preds"]
            self.references += run.outputs["target"]

    @traincore.hookimpl
    def on_evaluation_finishing(self, run):
        if self.references:
            run.log({"bleu": sacrebleu.corpus_bleu(self.guesses, [self.references]).score})


def train(folder):
    traincore.seed(0)
    splits = make_splits()
    words = sorted({word for pair in splits["train"] for word in " ".join(pair).split()})
    vocabulary = {word: i for i, word in enumerate(["<pad>", "<s>", "</s>", "<unk>", *words])}
    config = {"width": 48, "lr": 1e-2, "epochs": 4}
    model = Translator(vocabulary, config["width"])
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    with traincore.Run(
        folder,
        state={"model": model, "optimizer": optimizer, "vocabulary": vocabulary},
        hparams=config,
        plugins={
            "console": {},
            "csv": {},
            "tensorboard": {},
            "checkpoint": {"monitor": "val/bleu", "mode": "max"},
            "bleu": Bleu(),
        },
    ) as run:

        @run.on("epoch_end")
        def show_examples():
            rows = [(split, *splits[split][0]) for split in ("train", "val")]
            guesses = traincore.predict(model, [source for _, source, _ in rows], translate)
            rows = [(*row, guess) for row, guess in zip(rows, guesses, strict=True)]
            columns = ["split", "English", "German", "translation"]
            run.log({"examples": traincore.Table(rows, columns=columns)})

        traincore.fit(
            run,
            model,
            optimizer,
            loss_fn,
            DataLoader(splits["train"], batch_size=64, shuffle=True),
            DataLoader(splits["val"], batch_size=64),
            epochs=config["epochs"],
            clip_norm=1.0,
        )


def load_model(folder):
    """From a run's folder, or from one checkpoint."""
    best = traincore.load(folder, which="best")
    model = Translator(best.state["vocabulary"], best.hparams["width"])
    best.restore({"model": model})
    return model


def test(folder):
    model, pairs = load_model(folder), make_splits()["test"]
    with traincore.Run(f"runs/{folder.name}-test", plugins=["csv", Bleu()]) as run:
        scores = traincore.evaluate(model, loss_fn, DataLoader(pairs, batch_size=64), run=run)
        sources = DataLoader([source for source, _ in pairs], batch_size=64)
        guesses = traincore.predict(model, sources, translate, run=run)
        latency = traincore.measure_latency(model, [pairs[0][0]], translate, limit=0.05, run=run)
    (run.folder / "translations.txt").write_text("\n".join(guesses), encoding="utf-8")
    print(f"Test BLEU: {scores['bleu']:.1f}")
    print(f"For example: {pairs[0][0]} -> {guesses[0]}")
    print(latency)


def prompt(folder):
    model = load_model(folder)
    with suppress(EOFError, KeyboardInterrupt):
        while sentence := input("English: "):
            print("German:", *traincore.predict(model, [sentence], translate))


if __name__ == "__main__":
    commands = {"train": train, "test": test, "prompt": prompt}
    parser = argparse.ArgumentParser(description="Translate numbers from English to German.")
    parser.add_argument("command", choices=commands)
    parser.add_argument("folder", nargs="?", type=Path, default="runs/translation")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # more only slow a model this small
    commands[arguments.command](arguments.folder)
