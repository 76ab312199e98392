"""The SDK's session in the client's process: credentials, a run of our own, and its notices."""

import atexit
import sys
from collections.abc import Callable, Mapping
from typing import Any

import wandb
from pydantic import ValidationError

from traincore_wandb._client import Client

_FIXED: dict[str, Any] = {"console": "off", "silent": True, "label_disable": True}
_NO_KEY = (
    "W&B is online and has no API key. Set WANDB_API_KEY, run `wandb login`, "
    'or log to disk with mode="offline" or WANDB_MODE=offline'
)


class Session:
    def __init__(self, before_teardown: Callable[[], None]) -> None:
        self._before_teardown = before_teardown
        self._client: Client | None = None

    def call(self, method: str, *arguments: object) -> object:
        return getattr(self if hasattr(self, method) else self._client, method)(*arguments)

    def check(self, settings: Mapping[str, Any]) -> str | None:
        """Return what is wrong with the settings, if anything. Asks nothing of the server."""
        try:
            resolved = wandb.setup(wandb.Settings(**settings, **_FIXED)).settings
            online = resolved.mode not in ("offline", "dryrun", "disabled")
            return _NO_KEY if online and not wandb.login(prompt=False, verify=False) else None
        except ValidationError as error:
            return "; ".join(
                f"{' '.join(map(str, problem['loc']))}: {problem['msg']}"
                for problem in error.errors()
            )
        except (ValueError, wandb.Error) as error:
            return str(error)

    def start(self, settings: Mapping[str, Any], config: dict[str, Any]) -> None:
        def refuse_stop() -> None:
            self.warning("A stop was asked for in W&B. Training goes on: signal its process.")

        run = wandb.init(
            config=config,
            resume="allow",
            settings=wandb.Settings(**settings, **_FIXED, stop_fn=refuse_stop),
        )
        self._client = Client(run)
        wandb.termsetup(run.settings, self)

    def leave(self) -> None:
        """Have the service write out its files, and remove the SDK's temporary ones."""
        self._before_teardown()
        wandb.teardown()
        atexit._run_exitfuncs()

    # What the SDK would have printed comes here.

    def info(self, msg: str) -> None:
        if "retry" in msg:
            self.warning(msg)

    def warning(self, msg: str) -> None:
        print(msg, file=sys.stderr)
        if self._client:
            self._client.notices.append(msg.removeprefix("wandb: "))

    error = warning
