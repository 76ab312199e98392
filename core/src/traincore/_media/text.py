"""Text, alone or as a caption.

Secrets are hidden when the text is read, so a secret that becomes known later is hidden too.
"""

import sys

from traincore._media.capture import check_size
from traincore._types.errors import LogError
from traincore._types.records import Media
from traincore._utils.messages import redact


def safe_text(text: str) -> str:
    """The text with secrets hidden, and with lone surrogates escaped so that it can be encoded."""
    return redact(text).encode(errors="backslashreplace").decode()


def _checked(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise LogError(f"{name} must be a str, not a {type(text).__name__}. Pass str(value).")
    check_size(name, sys.getsizeof(text))
    return text


class Text(Media):
    """Plain text. No dashboard reads it as Markdown or HTML."""

    def __init__(self, text: str) -> None:
        self._text = _checked("Text", text)

    @property
    def text(self) -> str:
        """The text, with secrets hidden."""
        return safe_text(self._text)

    @property
    def nbytes(self) -> int:
        return sys.getsizeof(self._text)

    def __repr__(self) -> str:
        return f"<Text of {len(self._text)} characters>"


class Captioned(Media):
    """The base of the media that may have a caption. A subclass adds its data to `_nbytes`."""

    def __init__(self, caption: str | None) -> None:
        self._caption = None if caption is None else _checked("caption", caption)
        self._nbytes = sys.getsizeof(caption)

    @property
    def caption(self) -> str | None:
        """The caption, with secrets hidden."""
        return None if self._caption is None else safe_text(self._caption)

    @property
    def nbytes(self) -> int:
        return self._nbytes
