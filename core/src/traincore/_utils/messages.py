"""Warnings to the user, and keeping secrets out of all that is written or shown."""

import logging
import os
import re

HIDDEN = "[hidden]"
_SHORTEST_SECRET = 4  # hiding anything shorter would shred ordinary text
_SHORTEST_GUESSED_SECRET = 8

_SECRET_NAME = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|credentials?|webhook|authorization"
    r"|(api|access|secret|private|auth|wandb)_?key)($|_)|(^|_)token$"
)
# A tokenizer's special tokens are settings, not credentials.
_VOCABULARY_NAME = re.compile(
    r"(^|_)(bos|eos|sos|pad|padding|unk|unknown|sep|cls|class|mask|start|end|stop|blank|image"
    r"|special|per|next|first|last)_token$"
)
_SECRET_SHAPE = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)"  # user:password in a URL
    r"|(?<=hooks\.slack\.com/)[\w/-]+"
    r"|\b(xox[a-z]-|hf_|ghp_|github_pat_|wandb_v1_|sk-)(?=[\w-]*[A-Z0-9])[\w-]{20,}"
)

logger = logging.getLogger("traincore")
_secrets: frozenset[str] = frozenset()  # replaced, never changed: other threads read it


def is_secret_name(name: str) -> bool:
    """Whether an hparam, flag or environment variable of this name holds a credential."""
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY_NAME.search(words)


def keep_secret(value: str, *, guessed: bool = False) -> None:
    """From now on, have `redact` hide this value, also as a repr or an error would spell it."""
    global _secrets
    shortest = _SHORTEST_GUESSED_SECRET if guessed else _SHORTEST_SECRET
    spellings = {value, value.strip(), repr(value)[1:-1]}
    _secrets |= {spelling for spelling in spellings if len(spelling.strip()) >= shortest}


def keep_environment_secrets() -> None:
    for name, value in os.environ.items():
        if is_secret_name(name):
            keep_secret(value, guessed=True)


def redact(text: str) -> str:
    """Return the text with every secret that traincore knows or recognises hidden."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _SECRET_SHAPE.sub(HIDDEN, text)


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
