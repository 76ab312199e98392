"""`watched:///PATH`: fsspec's local driver, which a test watches and steers through files.

It runs in the mirror's own process, so it imports little.
"""

import json
import random
import shutil
import time
from contextlib import suppress
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem


def driver_processes(parent):
    """The ids of the drivers that a process has started, and that have not ended."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended meanwhile
            is_child = f"\nPPid:\t{parent}\n".encode() in (process / "status").read_bytes()
            if is_child and b"FsspecStorage" in (process / "cmdline").read_bytes():
                found.add(int(process.name))
    return found


class Watched(LocalFileSystem):
    """Before each call it looks in the folder `controls`, at the files:

    fail, deny, hold   the call fails, is denied or waits, if it has the file's text in it
    watch              names a folder, of which it leaves a copy in `seen`
    """

    protocol = "watched"

    def __init__(self, controls):
        super().__init__()
        self._controls = Path(controls)
        self._count = 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("watched://"))

    def ls(self, path, **options):
        self._before("ls", path)
        return super().ls(path, **options)

    def cat_file(self, path):
        self._before("read", path)
        return super().cat_file(path)

    def pipe_file(self, path, value):
        self._before("write", path, len(value))
        super().pipe_file(path, value)

    def get_file(self, path, file):
        self._before("download", path)
        super().get_file(path, file)

    def put_file(self, file, path):
        self._before("upload", path)
        super().put_file(file, path)

    def mv(self, partial, path):
        self._before("publish", path)
        super().mv(partial, path)

    def rm_file(self, path):
        self._before("delete", path)
        super().rm_file(path)

    def _before(self, verb, path, size=0):
        random.random()  # as real drivers do
        call = f"{verb} {path}"
        if (watch := self._controls / "watch").exists():
            self._count += 1
            if (folder := Path(watch.read_text())).exists():
                shutil.copytree(folder, self._controls / "seen" / f"{self._count:04d}")
        with (self._controls / "calls").open("a") as log:
            log.write(json.dumps([verb, path, size]) + "\n")
        while self._applies("hold", call):
            (self._controls / "held").touch()
            time.sleep(0.005)
        if self._applies("fail", call):
            raise ConnectionError("no route to https://storage.invalid/a?sig=S1gnature")
        if self._applies("deny", call):
            raise PermissionError("Access Denied")

    def _applies(self, control, call):
        try:
            verb, _, part = (self._controls / control).read_text().partition(" ")
        except FileNotFoundError:
            return False
        return call.startswith(verb) and part in call
