"""Warnings to the user, and keeping secrets out of all that is written or shown."""

import logging
import os
import re
from typing import TypeVar

from traincore._utils.blocked_output import HoldWhileBlocked
from traincore._utils.secret_rules import is_distinctive, is_secret, is_words

HIDDEN = "[hidden]"
_SHORTEST_SECRET = 4  # hiding anything shorter would cut up ordinary text

_SECRET_SHAPE = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)"  # user:password in a URL
    r"|(?<=hooks\.slack\.com/)[\w/-]+"
    r"|\b(?:xox[a-z]-|ghp_|github_pat_|wandb_v1_|(?P<common_prefix>hf_|sk-))"
    r"(?=[\w-]*[A-Z0-9])[\w-]{20,}"
)

Value = TypeVar("Value")

logger = logging.getLogger("traincore")
logger.addFilter(HoldWhileBlocked(logger))
# Both sets are replaced, never changed, because other threads read them.
_secrets: frozenset[str] = frozenset()
_secrets_after_names: frozenset[re.Pattern[str]] = frozenset()


def keep_secret(value: str) -> None:
    """From now on, have `redact` hide this value, also as a repr or an error would spell it."""
    global _secrets
    spellings = {value, value.strip(), repr(value)[1:-1]}
    _secrets |= {spelling for spelling in spellings if len(spelling.strip()) >= _SHORTEST_SECRET}


def hide_if_secret(name: str, value: Value) -> Value | str:
    """Return a setting's value, or `HIDDEN` if it is a secret, which `redact` then knows.

    `redact` hides a distinctive value anywhere. It hides one that could be an ordinary word only
    after its name, as in `password=dragon` or `--password dragon`.
    """
    global _secrets_after_names
    if not is_secret(name, value):
        return value
    if is_distinctive(name, text := str(value)):
        keep_secret(text)
    elif text.strip():
        # The name may be spelt `api_key`, `API_KEY`, `apiKey` or `--api-key`.
        key = "[_-]?".join(re.findall(r"[^\W_]", name.rstrip(".").rpartition(".")[2]))
        named = rf"""(?i:{key}["']?\s*[=:]\s*|--[\w.-]*{key}["',\s]+)["']?"""
        _secrets_after_names |= {re.compile(rf"({named}){re.escape(text)}(?!\w)")}
    return HIDDEN


def keep_environment_secrets() -> None:
    """Have `redact` hide the secrets among the environment variables."""
    for name, value in os.environ.items():
        hide_if_secret(name, value)


def redact(text: str) -> str:
    """Return the text with every secret that traincore knows or recognises hidden."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    for pattern in sorted(_secrets_after_names, key=lambda it: len(it.pattern), reverse=True):
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return _SECRET_SHAPE.sub(_hide_unless_name, text)


def _hide_unless_name(found: re.Match[str]) -> str:
    """A name such as `hf_bert_base_uncased_v2` only begins like a token."""
    return found[0] if found["common_prefix"] and is_words(found[0]) else HIDDEN


def warn(text: str) -> None:
    """Warn the user, from any thread, with secrets hidden.

    This goes through the `traincore` logger and not through `warnings`, whose filters could turn
    a dashboard's outage into an exception.
    """
    logger.warning("traincore: %s", redact(text))


def describe(error: BaseException) -> str:
    """An exception's type and message, with secrets hidden."""
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be printed)"
    return redact(f"{type(error).__name__}: {message}" if message else type(error).__name__)


class WarnOnce:
    """Gives the first warning on each topic and drops the rest."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def warn(self, topic: str, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(text)
