"""Finding installed plugins from their metadata, and importing one when it is named."""

import sys
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from traincore._types.errors import ConfigError, TraincoreError, suggest
from traincore._utils.messages import describe

PLUGINS = "traincore.plugins"
COMMANDS = "traincore.commands"
DEFAULT_PLUGINS = ("console", "csv", "checkpoint")
FIRST_PARTY = (
    *DEFAULT_PLUGINS,
    *("check-resume", "early-stopping", "media", "monitor"),
    *("slack", "tensorboard", "visdom", "wandb"),
)


@dataclass(frozen=True)
class Installed:
    """One entry point, with the metadata of its distribution."""

    entry_point: EntryPoint

    @property
    def name(self) -> str:
        return self.entry_point.name

    def metadata(self) -> dict[str, str]:
        fields: Any = self.entry_point.dist.metadata if self.entry_point.dist else {}
        return {
            "name": self.name,
            "version": fields.get("Version", ""),
            "distribution": fields.get("Name", ""),
            "summary": fields.get("Summary", ""),
        }

    def origin(self) -> str:
        return "{distribution} {version}".format_map(self.metadata())

    def load(self) -> Any:
        self._check_core_version()
        try:
            return self.entry_point.load()
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"{self.name!r}, from {self.origin()}, fails on import: {describe(error)}. "
                "Reinstall or upgrade that distribution."
            ) from error

    def make(self, factory: Any, options: dict[str, object]) -> object:
        try:
            return factory(**options)
        except TraincoreError:
            raise
        except Exception as error:
            raise ConfigError(
                f"Plugin {self.name!r}, from {self.origin()}, cannot be made: {describe(error)}."
            ) from None  # the original may quote a secret

    def provides(self, plugin_class: type) -> bool:
        """Whether this entry point leads to the class. Imports nothing."""
        found: object = sys.modules.get(self.entry_point.module)
        for name in (self.entry_point.attr or "").split("."):
            found = getattr(found, name, None)
        return found is plugin_class

    def _check_core_version(self) -> None:
        from packaging.requirements import Requirement  # slow to import, and listing needs none

        from traincore._version import __version__

        for text in (self.entry_point.dist.requires if self.entry_point.dist else None) or ():
            needed = Requirement(text) if text.lower().startswith("traincore") else None
            if needed is None or needed.name.lower() != "traincore" or needed.marker:
                continue
            if not needed.specifier.contains(__version__, prereleases=True):
                raise ConfigError(
                    f"{self.name!r}, from {self.origin()}, needs {needed}, but traincore "
                    f"{__version__} is installed. Install versions that go together."
                )


class Catalog:
    """The entry points that are installed in one group."""

    def __init__(self, group: str = PLUGINS) -> None:
        found = sorted(entry_points(group=group), key=lambda entry_point: entry_point.name)
        self.installed = [Installed(entry_point) for entry_point in found]
        self.names = list(dict.fromkeys(each.name for each in self.installed))

    def find(self, name: str) -> Installed:
        claims = [each for each in self.installed if each.name == name]
        if len(claims) > 1:
            origins = " and ".join(sorted(claim.origin() for claim in claims))
            raise ConfigError(f"The name {name!r} is claimed by {origins}. Uninstall all but one.")
        if not claims:
            raise ConfigError(self.explain_missing(name))
        return claims[0]

    def explain_missing(self, name: str) -> str:
        installed = f"Installed plugins: {', '.join(self.names) or 'none'}."
        if name in FIRST_PARTY:
            return (
                f"Plugin {name!r} is not installed. Install the package core-plugin-{name}: in a "
                f"checkout of traincore, run `pip install ./plugins/{name}`. {installed}"
            )
        fix = suggest(name, {*self.names, *FIRST_PARTY}) or (
            f" Install the package that provides it, by convention core-plugin-{name}."
        )
        return f"There is no plugin named {name!r}.{fix} {installed}"

    def name_of(self, plugin: object) -> str | None:
        return next((each.name for each in self.installed if each.provides(type(plugin))), None)
