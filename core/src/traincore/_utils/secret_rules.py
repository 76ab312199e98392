"""Guessing whether a setting is a secret, from its name and its value.

There are two questions. `is_secret` asks whether to hide the value where it is set: the less
certain the name, the more the value decides, and in doubt it is hidden. `is_distinctive` asks
whether to cut the value out of all other text too, which must never happen to an ordinary word.
"""

import os
import re
from enum import IntEnum
from functools import lru_cache

_SHORTEST_DISTINCTIVE = 8
_SHORTEST_ISSUED = 16  # services issue tokens at least this long; words are shorter

# These match a name in snake_case.
_SECRET_WORD = re.compile(
    r"(?<![^_])(?:(?P<password>pass(?:word|wd|phrase))|secret|credential|webhook|authorization"
    r"|(?:api|access|secret|private|auth|wandb)_?key)s?(?![^_])"
)
_ISSUED_TOKEN = re.compile(
    r"(?<![^_])(?:api|o?auth|access|refresh|bearer|session|security|private"
    r"|hf|huggingface|hub|gh|github|gitlab|slack|wandb)_?token(?![^_])"
)
_TOKENIZER_TOKEN = re.compile(
    r"(?<![^_])(?:bos|eos|eot|sos|pad|padding|unk|unknown|sep|cls|class|mask|start|end|stop|blank"
    r"|image|special|per|next|first|last|placeholder|initializer|trigger)_token$"
)
_FORM_OF_SECRET = re.compile(r"(?:_(?:url|value|json|str|string|header|hash|base|key|token))*")
_ABOUT_SECRET = re.compile(r".*_(?:file|filename|path|dir|folder|env|var|name|type|mode|method)")

# These match a value.
_UNSET = frozenset({"", "true", "false", "none", "null"})
_SWITCH = frozenset({"0", "1", "yes", "no", "on", "off"})
_INTEGER = re.compile(r"[-+]?\d{1,10}")
_DECIMAL = re.compile(r"[-+]?(?:\d{0,10}\.\d+(?:e[-+]?\d{1,3})?|\de[-+]?\d{1,3})")
_MARKUP = re.compile(r"""\s*[<\[][^"']*[>\]]\s*""")
_ALPHANUMERIC = re.compile(r"[A-Za-z0-9]+")
# No word has six consonants in a row or one letter four times, or is made like `topsecret`.
_MADE_UP = re.compile(
    r"[b-df-hj-np-tv-xz]{6}|(.)\1{3}|.(?:secret|passw)|secret(?:key|pass|token|value)", re.I
)
_PATH = re.compile(
    r"(?:~|\.\.?)/.*|/[^.]*\.[\w./-]*|[\w./ -]+\.(?:json|ya?ml|toml|ini|cfg|txt|env|pem|py)"
)


class _NameKind(IntEnum):
    """What a name says of its value, from the least likely secret to the most."""

    ORDINARY = 0
    ABOUT_SECRET = 1
    """`credentials_file`, `api_key_env`: where a secret is, or what sort it is."""
    OTHER_TOKEN = 2
    """`concept_token`, `discord_token`: a tokenizer's or a service's."""
    BARE_TOKEN = 3
    MENTIONS_SECRET = 4
    """`secret_sauce`, `password_prod`: a secret word with some other word after it."""
    CREDENTIAL = 5
    PASSWORD = 6
    """A person chose the value, so it can look like anything."""


def is_secret_name(name: str) -> bool:
    """Whether the name alone is enough to expect a secret, as `api_key` and `token` are."""
    kind = _kind_of(name)
    return kind is _NameKind.BARE_TOKEN or kind >= _NameKind.CREDENTIAL


def is_secret(name: str, value: object) -> bool:
    """Whether to hide this value of an hparam, a flag or an environment variable."""
    kind = _kind_of(name)
    if kind is _NameKind.ORDINARY or (text := str(value)).lower() in _UNSET:
        return False
    if kind is _NameKind.PASSWORD:
        return not isinstance(value, float)
    if isinstance(value, int | float | os.PathLike):
        return False
    if text.lower() in _SWITCH or _DECIMAL.fullmatch(text) or is_path(text):
        return False
    if kind is _NameKind.CREDENTIAL:
        return not (_snake_case(name).endswith("token") and _is_markup(text))
    if _INTEGER.fullmatch(text) or _is_markup(text):
        return False
    if kind is _NameKind.MENTIONS_SECRET:
        return True
    if kind is _NameKind.ABOUT_SECRET:
        is_location = bool({"/", "."} & set(text)) and "webhook" not in name.lower()
        return not (is_location or is_words(text) or len(text) < _SHORTEST_DISTINCTIVE)
    if kind is _NameKind.OTHER_TOKEN and len(text) < _SHORTEST_DISTINCTIVE:
        return False
    return not _could_be_in_vocabulary(text)


def is_distinctive(name: str, value: str) -> bool:
    """Whether a secret's value is so unlike ordinary text that any copy of it is the secret."""
    kind, text = _kind_of(name), value.strip()
    if len(text) < _SHORTEST_DISTINCTIVE or _is_word(text):
        return False
    if kind is _NameKind.MENTIONS_SECRET:
        return not is_words(text)
    return kind is _NameKind.PASSWORD or not _is_markup(text)


def is_words(text: str) -> bool:
    """Whether text has only words, short numbers and punctuation, as `bert-base_v2 2024` has."""
    return "://" not in text and all(
        len(piece) <= 2 or _is_word(piece) or (piece.isdigit() and len(piece) <= 4)
        for piece in _ALPHANUMERIC.findall(text)
    )


def is_path(text: str) -> bool:
    """Whether text is clearly a file's path. A slash is not enough: base64 has them."""
    return bool(_PATH.fullmatch(text)) or (text.startswith("/") and is_words(text))


def _is_word(text: str) -> bool:
    return (
        text.isalpha()
        and len(text) < _SHORTEST_ISSUED
        and text in (text.lower(), text.upper(), text.capitalize())
        and not _MADE_UP.search(text)
    )


def _is_markup(text: str) -> bool:
    """As `<|endoftext|>` and `[MASK]` are, but not a credential that was pasted in brackets."""
    pieces = _ALPHANUMERIC.findall(text)
    return bool(_MARKUP.fullmatch(text)) and all(len(it) < _SHORTEST_ISSUED for it in pieces)


def _could_be_in_vocabulary(text: str) -> bool:
    """Whether text is a word or a phrase, and not words joined to make a credential."""
    is_joined = len(text) >= _SHORTEST_ISSUED and re.fullmatch(r"[\w.-]+", text, re.ASCII)
    return is_words(text) and not is_joined and not _SECRET_WORD.search(_snake_case(text))


@lru_cache(maxsize=1024)
def _kind_of(name: str) -> _NameKind:
    """In a dotted name such as `credentials.user`, an outer secret name casts doubt on the rest."""
    *outer, last = name.split(".")
    inherited = (min(_kind_of_words(part), _NameKind.MENTIONS_SECRET) for part in outer)
    return max(_kind_of_words(name), _kind_of_words(last), *inherited)


def _kind_of_words(name: str) -> _NameKind:
    """The last words of a name say what its value is: a `password_file` is a file."""
    words = _snake_case(name)
    if _TOKENIZER_TOKEN.search(words):
        return _NameKind.ORDINARY
    secret_words, issued = list(_SECRET_WORD.finditer(words)), _ISSUED_TOKEN.search(words)
    if (secret_words or issued) and _ABOUT_SECRET.fullmatch(words):
        return _NameKind.ABOUT_SECRET
    if secret_words and _FORM_OF_SECRET.fullmatch(words, secret_words[-1].end()):
        return _NameKind.PASSWORD if secret_words[-1]["password"] else _NameKind.CREDENTIAL
    if issued and issued.end() == len(words):
        return _NameKind.CREDENTIAL
    if secret_words:
        return _NameKind.MENTIONS_SECRET
    if words == "token":
        return _NameKind.BARE_TOKEN
    return _NameKind.OTHER_TOKEN if issued or words.endswith("_token") else _NameKind.ORDINARY


def _snake_case(name: str) -> str:
    """`--hfToken2` becomes `hf_token`."""
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return words.lstrip("_").rstrip("_0123456789")
