"""Slack's blocks, built so that no text can ping, link, show a secret or break a size limit."""

import html
import re
from typing import Any

import traincore

Block = dict[str, Any]
SECTION_SIZE = 2900  # Slack takes 3,000 characters. We count bytes, which are never fewer.
_SUMMARY_SIZE = 300


def escape(text: str, size: int, *, keep_end: bool = False) -> str:
    """Make text safe to send, and cut it to so many bytes."""
    data = html.escape(traincore.redact(text), quote=False).encode(errors="replace")
    if len(data) <= size:
        return data.decode()
    if keep_end:  # what is left of an entity that the cut split is plain text
        return "…" + data[3 - size :].decode(errors="ignore")
    return re.sub(r"&\w*\Z", "", data[: size - 3].decode(errors="ignore")) + "…"


def plain(text: str, size: int = SECTION_SIZE) -> Block:
    safe = escape(text, size)
    return {"type": "section", "text": {"type": "plain_text", "text": safe, "emoji": False}}


def code(text: str) -> Block:
    """The end of the text, in a fixed-width font."""
    unfenced = re.sub("`(?=`)", "`\N{ZERO WIDTH SPACE}", traincore.redact(text))
    fenced = f"```\n{escape(unfenced, SECTION_SIZE, keep_end=True)}\n```"
    return {"type": "section", "text": {"type": "mrkdwn", "text": fenced, "verbatim": True}}


def message(summary: str, *blocks: Block) -> dict[str, Any]:
    """`summary` is what a notification shows."""
    return {
        "text": escape(summary, _SUMMARY_SIZE),
        "blocks": list(blocks),
        "mrkdwn": False,
        "parse": "none",
        "link_names": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }
