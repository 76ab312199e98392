"""The object that lives in the SDK's process: it checks credentials and opens the W&B run."""

import atexit
import sys
from collections.abc import Callable, Mapping
from typing import Any

import wandb
from pydantic import ValidationError

from traincore_wandb._client import WandbRunClient
from traincore_wandb._service import ServiceWatcher

_FIXED: dict[str, Any] = {"console": "off", "silent": True, "label_disable": True}
_NO_KEY = (
    "W&B is online and has no API key. Set WANDB_API_KEY, run `wandb login`, "
    'or log to disk with mode="offline" or WANDB_MODE=offline'
)
_STOP_IGNORED = "A stop was asked for in W&B. Training goes on: signal its process."


class SdkSession:
    """What the sink calls in the child process. After `start`, it has the run client's methods."""

    def __init__(self) -> None:
        self._service = ServiceWatcher()
        self._client: WandbRunClient | None = None

    def __getattr__(self, name: str) -> Callable[..., object]:
        method = getattr(self._client, name)

        def call(*arguments: object) -> object:
            try:
                return method(*arguments)
            except Exception as error:
                # If the service has died, end too: the sink then starts a new process.
                self._service.wait_for_check(is_disconnected=isinstance(error, ConnectionError))
                raise

        return call

    def check(self, settings: Mapping[str, Any]) -> str | None:
        """Return what is wrong with the settings, if anything. No request is made."""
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
        """Open the W&B run, or resume it."""
        logger = _NoticeLogger()
        run = wandb.init(
            config=config,
            resume="allow",
            settings=wandb.Settings(
                **settings, **_FIXED, stop_fn=lambda: logger.warning(_STOP_IGNORED)
            ),
        )
        self._client = WandbRunClient(run)
        self._client.notices = logger.notices
        wandb.termsetup(run.settings, logger)

    def teardown(self) -> None:
        """Have the service write out its files, and remove the SDK's temporary ones."""
        self._service.expect_exit()
        wandb.teardown()
        atexit._run_exitfuncs()  # this process ends by SIGKILL, which would skip them


class _NoticeLogger:
    """Receives what the SDK would have printed, and keeps the warnings for the user."""

    def __init__(self) -> None:
        self.notices: list[str] = []

    def info(self, msg: str) -> None:
        if "retry" in msg:
            self.warning(msg)

    def warning(self, msg: str) -> None:
        print(msg, file=sys.stderr)
        self.notices.append(msg.removeprefix("wandb: "))

    error = warning
