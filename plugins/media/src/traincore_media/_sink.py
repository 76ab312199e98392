"""The sink, which writes a file for each name and step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from traincore import ConfigError, Media, Record, SinkInfo, hookimpl, join_name, option, warn
from traincore_media._folder import FOLDER, MediaFolder
from traincore_media._formats import encode

_MIB = 1 << 20


@dataclass(kw_only=True)
class MediaFiles:
    """Writes logged images, audio, tables, text and histograms as files under media/."""

    keys: Sequence[str] = option(("*",), help="Glob patterns of the full names to write.")
    max_mib: float | None = option(
        1024.0, help="The most disk to use, in MiB, after which old files go. None sets no bound."
    )

    def validate(self) -> None:
        if self.max_mib is not None and self.max_mib <= 0:
            raise ConfigError(
                f"Option 'max_mib' of plugin 'media' is {self.max_mib:g}. "
                "Give a size above 0, or None for no bound."
            )

    @hookimpl
    def open_sink(self, info: SinkInfo) -> int:
        self._path = info.run_folder / FOLDER
        self._max_bytes = math.inf if self.max_mib is None else self.max_mib * _MIB
        self._folder = MediaFolder(info.run_folder, info.attempt, self._max_bytes)
        self._has_warned_of_deleting = self._has_warned_of_size = False
        if not info.replaying:
            # Files of the checkpoint's own step stay, as a final test's may not be logged again.
            self._folder.set_aside(info.resumed_from.step if info.resumed_from and info.cut else -1)
        return info.cut  # the journal holds no media

    @hookimpl
    def write_records(self, records: Sequence[Record]) -> None:
        for record in records:
            for name, value in record.media.items():
                self._write(join_name(record.phase, name), record.step, value)
        if self._folder.has_deleted and not self._has_warned_of_deleting:
            self._has_warned_of_deleting = True
            warn(
                f"{self._path} has reached {self.max_mib:g} MiB, so its oldest files are being "
                "deleted. To keep more, raise the option 'max_mib' of plugin 'media'."
            )

    def _write(self, full_name: str, step: int, value: Media) -> None:
        is_chosen = any(fnmatchcase(full_name, pattern) for pattern in self.keys)
        if not is_chosen or (encoded := encode(value)) is None:
            return
        if len(encoded.data) <= self._max_bytes:
            self._folder.write(full_name, step, encoded)
        elif not self._has_warned_of_size:
            self._has_warned_of_size = True
            warn(
                f"{full_name!r} at step {step} takes {len(encoded.data) / _MIB:.3g} MiB, more than "
                "the option 'max_mib' of plugin 'media' allows in all. Such files are not written."
            )
