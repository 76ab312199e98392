"""Slack's blocks, built so that no text can ping, link, show a secret or break a size limit."""

import html
import re
from typing import Any

import traincore

Block = dict[str, Any]
SECTION_SIZE = 2900  # in bytes, which keeps it under Slack's limit of 3,000 characters
_SUMMARY_SIZE = 300


def escape(text: str, size: int, *, keep_end: bool = False) -> str:
    """Make text safe to send, and cut it to `size` bytes."""
    data = html.escape(traincore.redact(text), quote=False).encode(errors="replace")
    if len(data) <= size:
        return data.decode()
    if keep_end:  # the tail of an entity that is cut, such as `mp;`, is harmless
        return "…" + data[3 - size :].decode(errors="ignore")
    return re.sub(r"&\w*\Z", "", data[: size - 3].decode(errors="ignore")) + "…"


def plain(text: str, size: int = SECTION_SIZE) -> Block:
    """A block that shows the text as it is."""
    safe = escape(text, size)
    return {"type": "section", "text": {"type": "plain_text", "text": safe, "emoji": False}}


def code(text: str) -> Block:
    """A block that shows the end of the text in a fixed-width font."""
    unfenced = re.sub("`(?=`)", "`\N{ZERO WIDTH SPACE}", traincore.redact(text))
    fenced = f"```\n{escape(unfenced, SECTION_SIZE, keep_end=True)}\n```"
    return {"type": "section", "text": {"type": "mrkdwn", "text": fenced, "verbatim": True}}


def message(summary: str, *blocks: Block) -> dict[str, Any]:
    """The body of a post. `summary` is what a notification shows."""
    return {
        "text": escape(summary, _SUMMARY_SIZE),
        "blocks": list(blocks),
        "mrkdwn": False,
        "parse": "none",
        "link_names": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }
