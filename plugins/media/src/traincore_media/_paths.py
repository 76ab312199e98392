"""From a full name and a step to a path that stays inside the media folder, and back."""

import hashlib
import re
from pathlib import Path

from traincore_media._formats import SUFFIXES

_FILE_NAME = re.compile(rf"step-(\d{{8,}})({'|'.join(map(re.escape, SUFFIXES))})")
# A leading dot could hide the folder or leave it, and `step-` could be taken for a file's name.
# The rest is what some filesystem refuses, or a terminal would act on.
_UNSAFE = re.compile(r'^\.|^s(?=tep-\d)|[. ]\Z|[%\\:*?"<>|\x00-\x1f\x7f-\x9f\ud800-\udfff]')
_LONGEST_PART = 200  # bytes; filesystems allow 255


def folder_of(full_name: str) -> Path:
    """A relative path with a level for each part of the name. No two names share one."""
    return Path(*map(_folder_name, full_name.split("/")))


def file_name(step: int, suffix: str) -> str:
    return f"step-{step:08d}{suffix}"


def step_of(file: Path) -> int | None:
    """Returns None for a file that this plugin did not name."""
    found = _FILE_NAME.fullmatch(file.name)
    return int(found[1]) if found else None


def _folder_name(part: str) -> str:
    name = _UNSAFE.sub(_percent_encoded, part) or "%"
    if len(encoded := name.encode()) > _LONGEST_PART:
        start = encoded[:_LONGEST_PART].decode(errors="ignore")
        return f"{start}%~{hashlib.sha256(encoded).hexdigest()[:16]}"
    return name


def _percent_encoded(found: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in found[0].encode(errors="surrogatepass"))
