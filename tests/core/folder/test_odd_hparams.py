from collections import UserString
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from omegaconf import MISSING, OmegaConf

import traincore
from traincore import Run


def stored(folder, hparams):
    """The hparams as a run, its folder and its checkpoint hold them, through a resume."""
    for stop in (1, None):
        plugins = ["checkpoint", "csv"]
        with Run(
            folder, hparams=hparams, plugins=plugins, max_steps=stop, on_change="error"
        ) as run:
            list(run.train(range(2)))
    assert run.hparams == traincore.read_run(folder).hparams == traincore.load(folder).hparams
    return dict(run.hparams)


@dataclass
class Schema:
    lr: float = MISSING
    size: int = 3


def test_omegaconf_values_that_do_not_resolve_stay_as_written(tmp_path, caplog):
    broken = {
        "missing": "???",
        "nowhere": "a/${nowhere}",
        "to_missing": "${model.missing}",
        "resolver": "${unknown:1}",
        "variable": "${oc.env:NO_SUCH_VARIABLE_IS_SET}",
        "loop": "${model.loop}",
        "parent": "${model}",
    }
    config = OmegaConf.create(
        {"lr": 0.1, "model": {**broken, "lr": "${lr}"}, "sizes": ["${lr}", "???", "${no}"]}
    )
    assert stored(tmp_path, {"config": config, "typed": OmegaConf.structured(Schema)}) == {
        "config": {"lr": 0.1, "model": {**broken, "lr": 0.1}, "sizes": [0.1, "???", "${no}"]},
        "typed": {"lr": "???", "size": 3},
    }
    assert not caplog.messages


def test_a_secret_in_a_value_that_does_not_resolve_is_hidden(tmp_path):
    config = OmegaConf.create({"password": "hunter2-hunter2${nowhere}"})
    assert stored(tmp_path, config) == {"password": "[hidden]"}


def test_no_secret_is_resolved_into_a_file(tmp_path, monkeypatch):
    secrets = {"DB_PASSWORD": "wyvern", "SERVICE": "k3y-of-th3-s3rvice", "SIGN": "c0ded-n0t-named"}
    ordinary = {"DATA": "/scratch/user42/set2024b", "MODEL": "resnet50", "RATE": "3e-4"}
    for name, value in (secrets | ordinary).items():
        monkeypatch.setenv(name, value)
    issued = "9fQ2xLm40ZpR7tWc81"
    OmegaConf.register_resolver("vault", lambda: issued, replace=True)
    private = {
        "login": "me ${oc.env:DB_PASSWORD}",
        "service": "${oc.env:SERVICE}",
        "urls": ["https://example.com/?k=${job.service}", "${vault:}"],
        "copy": "${job.urls[1]}",
        "outside": "me ${db.password}",
    }
    resolved = {name: f"${{oc.env:{name}}}" for name in ordinary}
    job = private | resolved | {"api_key": "${oc.env:SIGN}", "note": "with c0ded-n0t-named"}
    config = OmegaConf.create({"job": job, "db": {"password": "griffin"}})
    hidden = {"api_key": "[hidden]", "note": "with [hidden]"}
    assert stored(tmp_path, config.job) == private | ordinary | hidden
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert [it for it in (*secrets.values(), issued, "griffin") if it.encode() in written] == []


class Unprintable:
    def __str__(self):
        raise RuntimeError("no")


class Attributes(dict):
    __getattr__ = dict.__getitem__


@dataclass
class Unfinished:
    lr: float = 0.1
    later: int = field(init=False)


def test_no_odd_value_stops_a_run(tmp_path, caplog):
    itself = {"lr": 1}
    itself |= {"left": itself, "right": [itself]}
    shared = [1]
    odd = {
        "unprintable": (Unprintable(), "<Unprintable>"),
        "attributes": (Attributes(lr=1), {"lr": 1}),
        "unfinished": (Unfinished(), {"lr": 0.1, "later": "<AttributeError>"}),
        "itself": (itself, {"lr": 1, "left": "...", "right": ["..."]}),
        "twice": ([shared, shared], [[1], [1]]),
        "meta": (torch.empty(2, device="meta"), "<Tensor>"),
        "objects": (np.array([1j, None]), ["1j", None]),
        "endless": (range(10**30), f"range(0, {10**30})"),
        "short": (range(2), [0, 1]),
        "digits": (2**20_000, "<int of 20001 bits>"),
        "text": (UserString("abc"), "abc"),
        "frame": (pd.DataFrame({"tolist": [7]}), "   tolist\n0       7"),
        "series": (pd.Series([1.5, None]), [1.5, "nan"]),
    }
    given = {name: value for name, (value, _) in odd.items()}
    assert stored(tmp_path, given) == {name: plain for name, (_, plain) in odd.items()}
    assert not caplog.messages


def test_what_nests_too_deep_is_cut(tmp_path):
    deep, expected = 1, "..."
    for level in range(100):
        deep, expected = {"a": deep}, {"a": expected} if level < 32 else expected
    assert stored(tmp_path, deep) == expected


def test_a_data_frames_text_does_not_follow_the_terminal(tmp_path):
    hparams = {"folds": pd.DataFrame(np.arange(3000).reshape(100, 30))}
    wide = stored(tmp_path / "wide", hparams)
    with pd.option_context("display.width", 40, "display.max_columns", 4, "display.max_rows", 3):
        assert stored(tmp_path / "narrow", hparams) == wide
    assert "100 rows x 30 columns" in wide["folds"]
