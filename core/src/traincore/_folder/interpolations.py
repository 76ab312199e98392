"""Reading an OmegaConf config, whose values are worked out when they are read."""

import os
import re
import sys
from typing import Any

from traincore._utils.secret_rules import is_secret, is_secret_name, is_words

_REFERENCE = re.compile(r"\$\{([^}]*)")
# As services issue them: a long run of letters and digits, or a UUID.
_ISSUED = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}|[\da-f]{8}(-[\da-f]{4}){4}", re.I)
_SHORTEST_PASSWORD = 4
_SHORTEST_UNNAMED_SECRET = 12  # `resnet50` is shorter


def is_config(value: object) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and omegaconf.OmegaConf.is_config(value)


def config_parts(config: Any, name: str) -> dict[Any, Any]:
    """A config's values by key or index. `name` is its dotted name.

    A value stays as written, such as `???` or `${a}`, if it is missing, if it does not resolve, or
    if resolving it might bring out a secret.
    """
    written = sys.modules["omegaconf"].OmegaConf.to_container(config)
    parts = dict(enumerate(written)) if isinstance(written, list) else written
    return {key: _read(config, key, f"{name}.{key}", part) for key, part in parts.items()}


def _read(config: Any, key: Any, name: str, written: object) -> object:
    try:
        value = config[key]
    except Exception:
        return written
    if not isinstance(written, str) or "${" not in written or is_config(value):
        return value
    if is_secret(name, value):  # the caller hides it, and so learns to hide its copies
        return value
    return written if _may_hold_secret(written, str(value)) else value


def _may_hold_secret(written: str, resolved: str) -> bool:
    names = re.findall(r"[\w.]+", " ".join(_REFERENCE.findall(written)))
    return (
        any(is_secret_name(name) and is_secret(name, resolved) for name in names)
        or any(match[0] not in written for match in _ISSUED.finditer(resolved))
        # By value, because a variable may come in through other keys, or through any resolver.
        or any(text in resolved and _is_private(name, text) for name, text in os.environ.items())
    )


def _is_private(variable: str, text: str) -> bool:
    if len(text) >= _SHORTEST_PASSWORD and is_secret(variable, text):
        return True
    is_ordinary = text.startswith(("/", ".", "~")) or is_words(text)
    return len(text) >= _SHORTEST_UNNAMED_SECRET and not is_ordinary
