"""The sink: each batch of records becomes one write."""

from dataclasses import dataclass
from pathlib import Path

from traincore import Dashboard, RecordBatch, SinkInfo, by_column, hookimpl, replace_atomically
from traincore_tensorboard._resume import start_file
from traincore_tensorboard._summaries import encode_hparams, encode_records

# Readers keep the first hparams that they load, so the latest go in a file that sorts first.
_HPARAMS_FILE = "events.out.tfevents.000000.hparams"


@dataclass(kw_only=True)
class TensorBoard(Dashboard):
    """Writes scalars, media and hparams for TensorBoard, to `tensorboard/` in the run's folder."""

    is_local = True

    @hookimpl
    def open_sink(self, info: SinkInfo) -> int:
        folder = info.run_folder / "tensorboard"
        folder.mkdir(exist_ok=True)
        _write_hparams(folder, info)
        self._path, last, self._index = start_file(folder, info)
        self._size, self._step = self._path.stat().st_size, last.step
        return last.number

    @hookimpl
    @by_column
    def write_records(self, records: RecordBatch) -> None:
        data = encode_records(records, self)
        with self._path.open("r+b") as file:
            file.seek(self._size)  # so that a retry overwrites a failed call's partial write
            file.write(data)
        if (first := records[0]).step > self._step:
            self._index.begin_step(first.number)
        self._index.add(data)
        self._size += len(data)
        self._step = max(self._step, *(max(group.steps) for group in records.groups))


def _write_hparams(folder: Path, info: SinkInfo) -> None:
    if not info.hparams:
        (folder / _HPARAMS_FILE).unlink(missing_ok=True)
        return
    name = info.name.encode(errors="replace").decode()  # a folder's name need not be UTF-8
    # The default temporary name would contain "tfevents", so readers would load that file too.
    with replace_atomically(folder / _HPARAMS_FILE, partial_name=".hparams.partial") as partial:
        partial.write_bytes(encode_hparams(info.hparams, trial=f"{name} {info.run_id}"))
