"""Running the code on a page of the manual."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def run_page(name):
    """Run its python blocks in order, as one script, and return the script's variables."""
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / name).read_text(), re.M | re.S)
    variables = {}
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{name}, block {number}", "exec"), variables)
    return variables
