"""`predict`: a model's outputs for one input or a loader."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from traincore._media.table import PreviewTable
from traincore._recipes.arguments import check_kind, check_run, no_batches
from traincore._recipes.batches import same_sequence_type, to_device
from traincore._recipes.models import Device, Placement, Precision, evaluating
from traincore._run.run import Run
from traincore._types.errors import ConfigError

Forward = Callable[[Any, Any], Any]

_ONE_INPUT = (torch.Tensor, np.ndarray, str, bytes, Mapping, tuple, list)
_ROWS_SHOWN = 16
_CHARACTERS_SHOWN = 200


def predict(
    model: nn.Module,
    inputs: Any,
    forward: Forward | None = None,
    *,
    device: Device = None,
    precision: Precision = None,
    run: Run | None = None,
    name: str = "predict",
) -> Any:
    """Return the model's output, on the CPU, in evaluation mode and without gradients.

    Args:
        inputs: One input, or a loader, whose outputs are joined in order. A tensor, array, string,
            mapping, tuple or list is one input. Any other iterable is a loader.
        forward: Called as `forward(model, batch)`. By default the model is called, with a tuple or
            list as its arguments, or a mapping as its keywords.
        run: Makes this a pass called `name`, with each output in `run.outputs["preds"]`, and
            logs the number of predictions and a table of the first few.
    """
    forward = checked_forward(forward)
    placement = Placement(model, device, precision)
    batches = inputs if is_loader(inputs) else [inputs]
    if run is not None:
        check_run(run)
        batches = run.evaluate(batches, name)
    outputs = []
    with evaluating(model):
        for batch in batches:
            with placement.autocast():
                output = forward(model, placement.move(batch))
            outputs.append(to_device(output, torch.device("cpu")))
            if run is not None:
                run.outputs["preds"] = output
    if not outputs:
        raise no_batches("inputs")
    result = _joined(outputs) if is_loader(inputs) else outputs[0]
    if run is not None:
        run.log({f"{name}/{key}": value for key, value in _summary(result).items()})
    return result


def is_loader(inputs: object) -> bool:
    return isinstance(inputs, Iterable) and not isinstance(inputs, _ONE_INPUT)


def checked_forward(forward: Forward | None) -> Forward:
    check_kind("forward", forward or _call, Callable, "a function of the model and a batch")
    return forward or _call


def _call(model: nn.Module, batch: Any) -> Any:
    try:
        if isinstance(batch, Mapping):
            return model(**batch)
        return model(*batch) if isinstance(batch, tuple | list) else model(batch)
    except TypeError as error:
        error.add_note(
            "If the batch holds more than the model takes, pass a function such as "
            "forward=lambda model, batch: model(batch[0])."
        )
        raise


def _joined(outputs: list[Any]) -> Any:
    """Concatenate the batches' outputs. Tensors that differ in shape become a list of rows."""
    first = outputs[0]
    if isinstance(first, torch.Tensor | np.ndarray):
        if odd := [output.shape for output in outputs if output.ndim != first.ndim]:
            raise ConfigError(
                f"Outputs of shapes {tuple(first.shape)} and {tuple(odd[0])} cannot be joined. "
                "If squeeze() drops the axis of a batch of one, name the axis, as in squeeze(-1)."
            )
        if len({output.shape[1:] for output in outputs}) > 1:
            return [row for output in outputs for row in output]
        if isinstance(first, np.ndarray):
            return np.concatenate(outputs) if first.ndim else np.stack(outputs)
        return torch.cat(outputs) if first.ndim else torch.stack(outputs)
    if isinstance(first, Mapping):
        return {key: _joined([output[key] for output in outputs]) for key in first}
    if isinstance(first, tuple):
        return same_sequence_type(
            first, [_joined(list(column)) for column in zip(*outputs, strict=True)]
        )
    if isinstance(first, list):
        return [item for output in outputs for item in output]
    return outputs


def _summary(result: Any) -> dict[str, object]:
    if isinstance(result, tuple):
        result = dict(enumerate(result))
    parts = result if isinstance(result, Mapping) and result else {"prediction": result}
    columns = {str(key): _rows(part) for key, part in parts.items()}
    count = len(next(iter(columns.values())))
    shown = {
        key: [_cell(row) for row in rows[:_ROWS_SHOWN]]
        for key, rows in columns.items()
        if len(rows) == count
    }
    return {"count": count, "first": PreviewTable(shown)}


def _rows(part: Any) -> Any:
    return part if isinstance(part, list) or getattr(part, "ndim", 0) > 0 else [part]


def _cell(row: Any) -> object:
    if isinstance(row, torch.Tensor | np.ndarray | np.generic):
        row = row.reshape(-1)[:_CHARACTERS_SHOWN].tolist() if row.ndim else row.item()
    return row if isinstance(row, int | float) else str(row)[:_CHARACTERS_SHOWN]
