"""The manual's way from a best checkpoint to a folder that `from_pretrained` opens."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

import traincore
from support.pages import code_blocks


@pytest.mark.slow
def test_a_model_and_an_adapter_come_back_with_their_best_scores(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    traincore.seed(0)
    page = {"torch": torch, "traincore": traincore}
    blocks = code_blocks("using-a-model.md", "A folder for `from_pretrained`")
    for block, (name, folder) in zip(blocks, [("gpt", "gpt"), ("adapted", "lora")], strict=True):
        exec(block.code, page)
        scores = traincore.evaluate(page[name], page["language_loss"], page["text"])
        assert scores["loss"] == traincore.load(f"runs/{folder}", which="best").metrics["val/loss"]
    adapter = safetensors.torch.load_file("exported/adapter/adapter_model.safetensors")
    assert all("lora_" in key and each.any() for key, each in adapter.items())
    assert not Path("exported/adapter/model.safetensors").exists()
    assert not [each for each in caplog.records if each.name == "traincore"]
