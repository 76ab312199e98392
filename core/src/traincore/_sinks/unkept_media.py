"""Telling the user, once, that logged media go nowhere."""

from collections.abc import Iterable, Mapping

from traincore._media import Audio, Histogram, Image, Table, Text
from traincore._media.table import PreviewTable
from traincore._plugins.manager import PluginManager
from traincore._plugins.plugin import Plugin
from traincore._types.records import Media
from traincore._utils.messages import warn

_KINDS = (Image, Audio, Table, Text, Histogram)


class UnkeptMediaNotice:
    """Warns of the first value of a kind that no plugin keeps."""

    def __init__(self, manager: PluginManager) -> None:
        # A sink that another plugin has turned off, as check-resume does, was still asked for.
        sinks = [plugin for plugin in manager.ever_named if plugin.is_sink]
        takers = {each.plugin_name for each in manager.hook.write_records.get_hookimpls()}
        has_wrapper = not takers <= {sink.name for sink in sinks}
        kept = _KINDS if has_wrapper else tuple(kind for sink in sinks for kind in _kept_by(sink))
        self._unkept = tuple(kind for kind in _KINDS if not issubclass(kind, kept))

    def check(self, logged: Iterable[Mapping[str, Media]]) -> None:
        for by_name in logged if self._unkept else ():
            for name, value in by_name.items():
                if isinstance(value, self._unkept) and not isinstance(value, PreviewTable):
                    self._unkept = ()
                    warn(
                        f"no plugin keeps the {type(value).__name__} that was logged as {name!r}. "
                        "To write media as files in the run's folder, turn on the plugin 'media': "
                        'extra_plugins=["media"], or TRAINCORE_PLUGINS=media.'
                    )


def _kept_by(sink: Plugin) -> Iterable[type]:
    """A sink keeps every kind, unless its own class says otherwise. A subclass may keep more."""
    if "write_records" not in sink.hooks:
        return ()
    is_declared = "kept_media_types" in vars(type(sink.instance))
    return sink.instance.kept_media_types if is_declared else _KINDS
