"""What is in the mirror, as far as we know, and the only ways in which it changes.

A checkpoint appears when its manifest is written, and disappears when its manifest is deleted.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from traincore import DamagedCheckpointError
from traincore_checkpoint._manifest import FILE_NAME, MAX_SIZE, Manifest, parse_manifest
from traincore_checkpoint._mirror import blocks
from traincore_checkpoint._mirror.blocks import Block
from traincore_checkpoint._mirror.driver import Driver, MissingError
from traincore_checkpoint._mirror.identity import RUN_FILE, ConflictError, Identity, identify
from traincore_checkpoint._retention import reasons_to_keep
from traincore_checkpoint._shelf import FOLDER, place_of

BLOCKS_FOLDER = "history-blocks"


def oldest_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (place_of(name), name))


def worth_keeping(by_name: Mapping[str, Manifest]) -> dict[str, list[str]]:
    """Those that the newest one's policy keeps, each with its reasons."""
    manifests = [by_name[name] for name in oldest_first(by_name)]
    return reasons_to_keep(manifests, manifests[-1].policy) if manifests else {}


class Remote:
    def __init__(self, driver: Driver) -> None:
        self.url = driver.url
        self.run_file: bytes | None = None
        self.identity = Identity()
        self.blocks: dict[Block, int] = {}
        self.whole: dict[str, Manifest] = {}
        self.damaged: dict[str, str] = {}
        """What is wrong with each checkpoint that has a manifest and yet is not whole."""
        self.unfinished: set[str] = set()
        self._rejected: dict[str, str] = {}  # damage that a listing does not show
        self._driver = driver

    def survey(self) -> None:
        """Look in the reverse of the order of writing, in case another machine still writes."""
        names = self._driver.names()
        if blocks.FOLDER in names:
            raise ConflictError(
                f"{self.url} is a run's folder, not a mirror. Give the mirror a place of its own."
            )
        folders: dict[str, dict[str, int]] = {}
        for path, size in (self._driver.sizes(FOLDER) if FOLDER in names else {}).items():
            name, _, file = path.partition("/")
            if file and place_of(name):
                folders.setdefault(name, {})[file] = size
        whole, damaged = {}, {}
        for name, sizes in folders.items():
            try:
                if FILE_NAME in sizes and (manifest := self._manifest(name, sizes)).name == name:
                    whole[name] = manifest
            except DamagedCheckpointError as error:
                damaged[name] = str(error)
        found = blocks.named(self._driver.sizes(BLOCKS_FOLDER) if BLOCKS_FOLDER in names else {})
        run_file = self.read_run_file() if RUN_FILE in names else None
        identity = identify(run_file, whole.values(), self.url)
        if (folders or found) and not identity.ids:
            raise ConflictError(
                f"{self.url} holds checkpoints or a history, but no {RUN_FILE} to say whose. "
                "Empty it, or give the mirror a place of its own."
            )
        self.run_file, self.identity, self.blocks = run_file, identity, found
        self.whole, self.damaged = whole, damaged
        self.unfinished = {name for name, sizes in folders.items() if FILE_NAME not in sizes}

    def read_run_file(self) -> bytes | None:
        try:
            return self._driver.read(RUN_FILE)
        except MissingError:
            return None

    def write_run_file(self, data: bytes) -> None:
        self._driver.write(RUN_FILE, data)
        self.run_file = data

    def read_block(self, block: Block) -> bytes:
        return self._driver.read(f"{BLOCKS_FOLDER}/{block.name}")

    def write_block(self, block: Block, data: bytes) -> None:
        self._driver.write(f"{BLOCKS_FOLDER}/{block.name}", data)
        self.blocks[block] = len(data)

    def download(self, manifest: Manifest, file: str, target: Path) -> None:
        self._driver.download(f"{FOLDER}/{manifest.name}/{file}", target, manifest.files[file].size)

    def reject(self, name: str, damage: str) -> None:
        del self.whole[name]
        self.damaged[name] = self._rejected[name] = damage

    def add(self, manifest: Manifest, source: Path) -> None:
        if manifest.name in self.damaged:
            self.delete(manifest.name)
        folder = f"{FOLDER}/{manifest.name}"
        for file, expected in manifest.files.items():
            self._driver.upload(source / file, f"{folder}/{file}", expected.size)
        self._driver.write(f"{folder}/{FILE_NAME}", (source / FILE_NAME).read_bytes())
        self.whole[manifest.name] = manifest

    def delete(self, name: str) -> None:
        folder = f"{FOLDER}/{name}"
        self._driver.delete(f"{folder}/{FILE_NAME}")
        for known in (self.whole, self.damaged, self._rejected):
            known.pop(name, None)
        for file in self._driver.sizes(folder):
            self._driver.delete(f"{folder}/{file}")
        self.unfinished.discard(name)

    def _manifest(self, name: str, sizes: dict[str, int]) -> Manifest:
        folder = f"{self.url}/{FOLDER}/{name}"
        if name in self._rejected:
            raise DamagedCheckpointError(self._rejected[name])
        if sizes[FILE_NAME] > MAX_SIZE:
            raise DamagedCheckpointError(f"{folder}/{FILE_NAME} is damaged: it is far too big.")
        data = self._driver.read(f"{FOLDER}/{name}/{FILE_NAME}")
        manifest = parse_manifest(data, f"{folder}/{FILE_NAME}")
        for file, expected in manifest.files.items():
            if sizes.get(file) != expected.size:
                raise DamagedCheckpointError(f"{folder}/{file} is missing, or has the wrong size.")
        return manifest
