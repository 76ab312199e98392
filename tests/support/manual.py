"""The code in a page of the manual."""

import re
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[2] / "docs"


class Block(NamedTuple):
    lead: str
    """The paragraph before it, on one line."""
    language: str
    code: str


def code_blocks(page, heading):
    """Those under a second-level heading."""
    [_, section] = (DOCS / page).read_text().split(f"\n## {heading}\n")
    pieces = re.split(r"^```(\w*)\n", section.split("\n## ")[0], flags=re.MULTILINE)
    texts, languages, codes = pieces[:-1:4], pieces[1::4], pieces[2::4]
    leads = [" ".join(text.strip().split("\n\n")[-1].split()) for text in texts]
    return list(map(Block, leads, languages, codes))
