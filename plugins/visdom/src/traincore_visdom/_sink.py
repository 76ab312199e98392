"""The plugin: its options, and which pane each logged value goes to."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from urllib.parse import urlsplit

import traincore
from traincore import ConfigError, hookimpl, option
from traincore_visdom._client import Login, VisdomClient
from traincore_visdom._curve import Curve
from traincore_visdom._media import is_drawable, media_pane, table_pane
from traincore_visdom._names import ENV_NAME, PaneIds, env_for
from traincore_visdom._pane_sync import PaneSync
from traincore_visdom._plot import Plot

_SHORTEST_PAUSE = 0.8  # seconds between sends; just under the time between the core's flushes
_PAUSE_PER_CPU_SECOND = 20  # rendering holds the GIL, so more panes mean rarer sends


@dataclass(kw_only=True)
class Visdom(traincore.Dashboard):
    """Draws curves and media on a Visdom server."""

    url: str = option("http://localhost:8097", help="The server's address, with any base path.")
    env: str | None = option(None, help="The Visdom environment. By default, the run's name.")
    username: str | None = option(None, help="The user, for a server that wants a login.")
    password: str | None = option(None, help="That user's password.", secret=True)
    smoothing: float = option(
        0.0, help="Add a moving average of this weight, below 1, to training curves.", at_least=0
    )
    log_scale: bool | Sequence[str] = option(
        False, help="Give all plots a logarithmic axis, or those that these patterns match."
    )
    panes: Mapping[str, Sequence[str]] = option(
        {}, help="Plots of several metrics: for each title, patterns of the names that it shows."
    )

    def validate(self) -> None:
        if "@" in self.url:
            raise _option_error(
                "url", "must hold no login. Use the options 'username' and 'password'"
            )
        if not _is_http_address(self.url):
            raise _option_error(
                "url", "must have the form http://HOST:PORT or https://HOST:PORT/PATH"
            )
        if self.env is not None and not ENV_NAME.fullmatch(self.env):
            raise _option_error(
                "env",
                "must be up to 100 of the characters A-Z a-z 0-9 _ . - and start with neither of "
                f"the last two. Try {env_for(self.env)!r}",
            )
        if bool(self.username) != bool(self.password):
            raise _option_error(
                "password" if self.username else "username", "is needed for a login too"
            )
        if not 0 <= self.smoothing < 1:
            raise _option_error("smoothing", "must be at least 0 and below 1, as in 0.9")

    @hookimpl
    def open_sink(self, info: traincore.SinkInfo) -> int:
        login = Login(self.username, self.password) if self.username and self.password else None
        self._client = VisdomClient(self.url, self.env or env_for(info.name), login, info.time_left)
        found = self._client.list_panes()
        self._info, self._ids = info, PaneIds(info)
        self._panes = PaneSync(self._client, status_id=self._ids.of("status"))
        self._plots: dict[str, Plot] = {}
        self._lines: dict[str, list[tuple[str, Sequence[Curve]]]] = {}
        self._latest: traincore.Record | traincore.Event | None = None
        self._next_send = 0.0
        if hparams := list(traincore.flatten_hparams(info.hparams).items()):
            render = partial(table_pane, "hparams", ("name", "value"), hparams)
            self._panes.put(self._ids.of("hparams"), render)
        # The whole history is read before anything is drawn, so that no curve visibly shrinks.
        for record in info.history():
            self._add(record)
        for pane_id in found:
            if self._ids.is_replaced(pane_id) and pane_id not in self._panes:
                self._client.close(pane_id)
        return info.cut

    @hookimpl
    def write_records(self, records: Sequence[traincore.Record]) -> None:
        for record in records:
            self._add(record)

    @hookimpl
    def handle_event(self, event: traincore.Event) -> None:
        if isinstance(event, traincore.Progress):
            self._latest = event

    @hookimpl
    def flush_sink(self) -> None:
        if time.monotonic() < self._next_send and not self._panes.is_full():
            return
        started = time.thread_time()
        self._panes.send(self._status("running", self._position()))
        pause = (time.thread_time() - started) * _PAUSE_PER_CPU_SECOND
        self._next_send = time.monotonic() + max(pause, _SHORTEST_PAUSE)

    @hookimpl
    def close_sink(self, outcome: traincore.Outcome) -> None:
        position = f"step {outcome.step}, epoch {outcome.epoch}"
        self._panes.send(self._status(outcome, position, outcome.reason))
        self._client.save()

    def _add(self, record: traincore.Record) -> None:
        self._latest = record
        for name, value in self.select(record).items():
            if isinstance(value, int | float):
                for pane_id, curves in self._lines.get(name) or self._add_lines(name):
                    for curve in curves:
                        curve.add(record.step, value)
                    self._panes.mark_changed(pane_id)
            elif is_drawable(value):
                render = partial(media_pane, f"{name}, step {record.step}", value)
                self._panes.put(self._ids.of("media", name), render, value.nbytes)

    def _add_lines(self, name: str) -> list[tuple[str, Sequence[Curve]]]:
        """Add a new metric to each plot in `panes` that matches it, or else to its bare name's."""
        phase, bare_name = traincore.split_name(name)
        titles = [title for title, wanted in self.panes.items() if _match(wanted, name, bare_name)]
        lines = self._lines[name] = []
        for title in titles or [bare_name]:
            pane_id = self._ids.of("plot", title)
            plot = self._plots.setdefault(pane_id, Plot(title))
            plot.log_scale |= _match(self.log_scale, title, name, bare_name)
            smoothing = self.smoothing if phase == "train" else 0  # the others are means already
            lines.append((pane_id, plot.add_line(name if titles else phase, smoothing)))
            self._panes.put(pane_id, plot.render)
        return lines

    def _position(self) -> str | None:
        if (latest := self._latest) is None:
            return None
        # A killed run keeps the status "running", so the pane also shows the time of this update.
        updated = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(latest.time))
        return f"step {latest.step}, epoch {latest.epoch}\nas of {updated}"

    def _status(self, state: str, *details: str | None) -> str:
        heading = f"{self._info.name}: {state}", f"attempt {self._info.attempt}"
        return "\n".join(filter(None, (*heading, *details)))


def _match(patterns: bool | Iterable[str], *names: str) -> bool:
    if isinstance(patterns, bool):
        return patterns
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in names)


def _is_http_address(url: str) -> bool:
    try:
        address = urlsplit(url)
        has_host = bool(address.hostname) and address.port != 0
    except ValueError:
        return False
    is_plain = url.isascii() and url.isprintable() and not re.search("[ ?#]", url)
    return address.scheme in ("http", "https") and has_host and is_plain


def _option_error(name: str, problem: str) -> ConfigError:
    return ConfigError(f"Option {name!r} of plugin 'visdom' {problem}.")
