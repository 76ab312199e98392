"""The quantized weights and optimizers of bitsandbytes and torchao."""

import pytest
import safetensors.torch
from click.testing import CliRunner

from support.preloaded import launcher_for
from support.processes import run_child
from support.ranks import results
from traincore_checkpoint.cli import checkpoints


@pytest.fixture(scope="module")
def quantized():
    with launcher_for("support.quantized") as launcher:
        yield launcher


@pytest.mark.parametrize(
    ("base", "optimizer"),
    [
        ("bnb nf4", "bnb 8 bits"),
        ("bnb fp4", "ao 8 bits"),
        ("bnb int8", "ao 4 bits"),
        ("bfloat16", "ao 8 bits"),
        ("ao nf4", "ao float8"),
        ("ao int8", "adam"),
        ("ao int8 dynamic", "adam"),
        ("ao intx", "adam"),
        ("ao float8", "adam"),
        ("ao int8 training", "ao adam"),
        ("ao float8 training", "adam"),
    ],
)
def test_a_resume_and_a_load_are_exact(quantized, tmp_path, base, optimizer):
    child = quantized.run("resumed_and_unbroken", tmp_path, base, optimizer)
    [((unbroken, resumed, loaded), checks)] = results([child])
    assert unbroken == resumed == loaded
    assert checks == ["verified"]
    assert "traincore:" not in child.output


def export(*arguments):
    result = CliRunner().invoke(checkpoints, ["export", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    print(result.output)


def test_an_export_keeps_the_class_if_it_is_imported_and_else_the_parts(quantized, tmp_path):
    [expected] = results([quantized.run("trained", run := tmp_path / "run", "ao int8")])
    parts, bare, whole = (tmp_path / name for name in ("a.safetensors", "b.pt", "c.pt"))
    children = [
        run_child(export, run, "-o", parts),
        run_child(export, run, "-o", bare),
        run_child(export, run, "-o", whole, "--import", "torchao.quantization"),
    ]
    results(children)
    assert {"0.0.weight.qdata", "0.0.weight.scale"} < set(safetensors.torch.load_file(parts))
    assert ["--import torchao.quantization" in each.output for each in children] == [0, 1, 0]
    assert results([quantized.run("output_of_exported", whole, "ao int8")]) == [expected]
