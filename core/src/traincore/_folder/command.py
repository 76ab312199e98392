"""Hiding the secrets in a command line."""

import re
from collections.abc import Sequence
from itertools import pairwise

from traincore._utils.messages import hide_if_secret, redact
from traincore._utils.secret_rules import is_path

_NAME = re.compile(r"[\w.+-]+")
_INNER_SETTING = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]+)["']?\s*[=:]\s*"""
    r"""(?=(["'])(?P<quoted>.+?)\2|(?P<bare>[^\s,;&"'{}]+))"""
)


def without_secrets(command: Sequence[str]) -> list[str]:
    """Hide the values of `--api-key X`, `--token=X`, `wandb.password=X` and `WANDB.API_KEY X`.

    The first word is the program. `redact` learns each secret that is found.
    """
    words = list(command[:1])
    for before, word in pairwise(["", *command[1:]]):
        name, has_value, value = word.partition("=")
        shown = word
        if _could_be_name(before) and not word.startswith("--"):
            shown = hide_if_secret(before, word)
        if shown == word and has_value and _NAME.fullmatch(name):
            shown = f"{name}={hide_if_secret(name, value)}"
        words.append(_hide_inner_settings(word) if shown == word else shown)
    return [redact(word) for word in words]


def _could_be_name(word: str) -> bool:
    # A lone word such as `token`, or a file such as `secrets.yaml`, is more likely a value.
    return bool(_NAME.fullmatch(word)) and not word.isalpha() and not is_path(word)


def _hide_inner_settings(word: str) -> str:
    """Hide the secrets inside one word: a URL's query, a list of overrides, or JSON."""
    for setting in reversed(list(_INNER_SETTING.finditer(word))):
        start, end = setting.span("quoted" if setting["quoted"] else "bare")
        word = f"{word[:start]}{hide_if_secret(setting['name'], word[start:end])}{word[end:]}"
    return word
