"""Refusing, before any training, hparams that no manifest could hold."""

import json
from collections.abc import Mapping
from typing import Any

from traincore import CheckpointError
from traincore_checkpoint._manifest import MAX_SIZE

_MAX_SIZE = MAX_SIZE - (256 << 10)  # the rest is for the metrics and the list of files


def check_hparams(hparams: Mapping[str, Any]) -> None:
    if (size := _size_in_manifest(hparams)) > _MAX_SIZE:
        largest = max(hparams, key=lambda name: _size_in_manifest({name: hparams[name]}))
        raise CheckpointError(
            f"The hparams take {size:,} bytes as JSON, and a checkpoint has room for "
            f"{_MAX_SIZE:,}. The largest is {largest[:100]!r}. Move bulky values into state."
        )


def _size_in_manifest(hparams: Mapping[str, Any]) -> int:
    return len(json.dumps({"hparams": hparams}, indent=1))
