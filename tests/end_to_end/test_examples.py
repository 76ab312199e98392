"""The examples work, and what they report agrees with a computation of the test's own."""

import io
import itertools
import re
import shutil
import signal

import nbformat
import numpy as np
import pytest
import sacrebleu
import torch
from nbclient import NotebookClient
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

import traincore
from support.examples import EXAMPLES, preempt_example, run_example
from support.tensorboard_reader import accumulator, read_media_steps
from support.training import timeless
from support.transformers_processes import run_job


def test_the_index_names_every_example():
    linked = re.findall(r"\]\(([\w.]+)\)", (EXAMPLES / "README.md").read_text())
    examples = [path.name for path in EXAMPLES.iterdir() if path.suffix in (".py", ".ipynb")]
    assert set(examples) <= set(linked)
    assert all((EXAMPLES / name).exists() for name in linked)


def test_translation(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder, release = tmp_path / "run", tmp_path / "release"
    script = run_example("translation.py", "train", folder)
    assert script["spell"](4261) == (
        "four thousand two hundred sixty one",
        "vier tausend zwei hundert ein und sechzig",
    )
    splits = script["make_splits"]()
    assert not set(splits["train"]) & {*splits["val"], *splits["test"]}

    def corpus_bleu(model, split):
        sources, references = zip(*splits[split], strict=True)
        return sacrebleu.corpus_bleu(model.eval()(sources), [references]).score

    # The oldest checkpoint still makes mistakes, so a mean over batches would differ.
    oldest = traincore.load(min((folder / "checkpoints").glob("step-*")))
    model = script["Translator"](oldest.state["vocabulary"], oldest.hparams["width"])
    oldest.restore({"model": model})
    assert oldest.metrics["val/bleu"] == pytest.approx(corpus_bleu(model, "val"), abs=1e-9)
    assert oldest.metrics["val/bleu"] < 100

    events = accumulator(folder)
    [tag] = [tag for tag in events.Tags()["tensors"] if "examples" in tag]
    tables = [b" ".join(each.tensor_proto.string_val).decode() for each in events.Tensors(tag)]
    assert len(tables) == 4
    assert all(splits[split][0][0] in table for table in tables for split in ("train", "val"))

    best = traincore.load(folder, which="best")
    expected = corpus_bleu(script["load_model"](folder), "test")
    shutil.copytree(best.path, release)
    shutil.rmtree(folder)

    run_example("translation.py", "test", release)
    results = tmp_path / "runs/release-test"  # not beside it, where other checkpoints may be
    logged = {k: v for record in traincore.history(results) for k, v in record.values.items()}
    guesses = (results / "translations.txt").read_text(encoding="utf-8").split("\n")
    written = sacrebleu.corpus_bleu(guesses, [[german for _, german in splits["test"]]]).score
    assert logged["bleu"] == pytest.approx(expected) == written
    assert logged["bleu"] > 90
    assert logged["predict/count"] == 200
    assert 0 < logged["latency/p50"] <= logged["latency/p99"]

    monkeypatch.setattr("sys.stdin", io.StringIO("Four thousand two hundred sixty one\nbanana\n"))
    run_example("translation.py", "prompt", release)
    printed = capsys.readouterr().out
    assert "German: vier tausend zwei hundert ein und sechzig\n" in printed
    assert printed.count("German:") == 2


def test_autoencoder(tmp_path):
    script = run_example("autoencoder.py", tmp_path)
    steps = read_media_steps(tmp_path)
    assert steps["train/reconstructions"] == [100, 200, 300, 400]
    assert steps["val/reconstructions"] == list(range(45, 451, 45))

    held_out = torch.stack(list(script["val_set"]))
    with torch.no_grad():
        outputs = script["model"](held_out)
    error = (outputs - held_out).square().mean().item()
    assert script["run"].metrics["val/loss"] == pytest.approx(error, rel=1e-5)
    assert error < held_out.var(0).mean() / 2

    png = accumulator(tmp_path).Images("val/reconstructions")[-1].encoded_image_string
    pixels = np.asarray(Image.open(io.BytesIO(png)).convert("L")) / 255
    first_pair = torch.cat([held_out[0, 0], outputs[0, 0]])
    np.testing.assert_allclose(pixels[2:64:4, 2:32:4], first_pair, atol=1 / 255)


def test_gpt_is_killed_and_resumed_exactly_and_learns(tmp_path, caplog):
    options, updates = ["--steps", 30, "--every", 10, "--width", 32], itertools.count(1)

    def die_in_step_15(*_):
        if next(updates) == 15:
            raise InterruptedError

    with pytest.raises(InterruptedError), register_optimizer_step_post_hook(die_in_step_15):
        run_example("gpt.py", tmp_path / "broken", *options)
    with pytest.raises(SystemExit):
        preempt_example(13, "gpt.py", tmp_path / "broken", *options)
    assert traincore.load(tmp_path / "broken").step == 23
    resumed, unbroken = (run_example("gpt.py", tmp_path / f, *options) for f in ("broken", "whole"))

    weights = [script["model"].state_dict() for script in (resumed, unbroken)]
    assert [name for name in weights[0] if not torch.equal(*(w[name] for w in weights))] == []
    assert timeless(tmp_path / "broken") == timeless(tmp_path / "whole")
    assert not caplog.messages
    losses = [r.values["loss"] for r in traincore.history(tmp_path / "whole") if r.phase == "val"]
    assert losses == sorted(losses, reverse=True)
    assert (len(losses), losses[-1] < np.log(len(resumed["alphabet"])) - 1) == (3, True)


@pytest.fixture
def distilgpt2():
    """The model's folder in the local cache. The test downloads nothing."""
    from huggingface_hub import try_to_load_from_cache

    names = ("config.json", "tokenizer.json", "model.safetensors")
    files = [try_to_load_from_cache("distilbert/distilgpt2", name) for name in names]
    if not all(isinstance(file, str) for file in files):
        pytest.skip("distilbert/distilgpt2 is not in the cache. Run docs/examples/finetune.py once")
    return files[-1].removesuffix(names[-1])


@pytest.mark.hub
def test_finetuning_is_preempted_and_resumed_exactly(distilgpt2, tmp_path, caplog, monkeypatch):
    options = ["--model", distilgpt2, "--samples", 24, "--epochs", 1]
    with pytest.raises(SystemExit) as preempted:
        preempt_example(2, "finetune.py", tmp_path / "broken", *options)
    assert preempted.value.code == 128 + signal.SIGTERM
    assert traincore.read_run(tmp_path / "broken").status == "interrupted"

    caplog.clear()
    resumed = run_example("finetune.py", tmp_path / "broken", *options)
    monkeypatch.setenv("TRAINCORE_DISABLE", "checkpoint")
    unbroken = run_example("finetune.py", tmp_path / "unbroken", *options)
    assert (resumed["run"].resumed, resumed["run"].step) == (True, 3)
    weights = [script["model"].state_dict() for script in (resumed, unbroken)]
    assert [name for name in weights[0] if not torch.equal(*(w[name] for w in weights))] == []
    assert timeless(tmp_path / "broken") == timeless(tmp_path / "unbroken")
    assert not [message for message in caplog.messages if "traincore" in message]

    [batch] = resumed["val"]
    pretrained = resumed["AutoModelForCausalLM"].from_pretrained(distilgpt2)
    with torch.no_grad():
        before, after = (m.eval()(**batch).loss for m in (pretrained, resumed["model"].cpu()))
    assert resumed["run"].metrics["val/loss"] == pytest.approx(after.item(), rel=1e-4)
    assert after < before - 1
    shutil.rmtree(tmp_path)  # half a gigabyte, which pytest would keep


@pytest.mark.hub
def test_lora_is_killed_and_ends_with_the_stock_trainers_adapter(distilgpt2, tmp_path):
    def run(name, **how):
        options = ["--model", distilgpt2, "--samples", 32, "--epochs", 1, "--save-steps", 2]
        return run_job("run_lora_example", tmp_path / name, *options, **how)

    assert run("killed", kill_at=4).code == -signal.SIGKILL
    resumed, stock = run("killed"), run("stock", stock=True)
    assert (resumed.code, stock.code) == (0, 0), resumed.output + stock.output
    assert "traincore:" not in resumed.output
    assert traincore.read_run(tmp_path / "killed").attempts[-1]["resume_check"] == "verified"
    adapters = [
        tmp_path / name / "adapter/adapter_model.safetensors" for name in ("killed", "stock")
    ]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()
    history = traincore.history(tmp_path / "killed")
    earlier, later = (record.values["loss"] for record in history if record.phase == "val")
    assert later < earlier
    shutil.rmtree(tmp_path)  # a gigabyte, which pytest would keep


def test_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(EXAMPLES / "walkthrough.ipynb", as_version=4)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert "The same weights, bit for bit: True" in text
    assert float(re.search(r"Test accuracy at step \d+: ([\d.]+)%", text)[1]) > 90
    assert "traincore:" not in text
    assert any("image/png" in output.get("data", {}) for output in outputs)
