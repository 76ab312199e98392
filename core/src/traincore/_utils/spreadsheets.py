"""Keeping users' text from running as a formula when a CSV file is opened in a spreadsheet."""

import re
from urllib.parse import quote

_FORMULA = re.compile(r"\s*[=+\-@']")
# In some locales a semicolon starts a cell. Quotes then open no cell, so a line break starts one.
_BEFORE_FORMULA = r"[;\t\n\r](?=[\s\"]*[=+\-@])"
_UNSAFE_ON_ONE_LINE = rf"[\x00-\x1f\x7f-\x9f\u2028\u2029]|{_BEFORE_FORMULA}"
_UNSAFE = rf"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|{_BEFORE_FORMULA}"


def escape_cell(text: str, *, multiline: bool = False) -> str:
    """Return the text as a CSV file's cell that no spreadsheet runs as a formula.

    Most text is returned as it is. Other text gets a leading apostrophe, and its `%` and unsafe
    characters are percent-encoded, so that `urllib.parse.unquote(cell[1:])` gives it back. With
    `multiline`, line breaks and tabs stay. Quoting the cell is left to the CSV writer.
    """
    unsafe = _UNSAFE if multiline else _UNSAFE_ON_ONE_LINE
    if _FORMULA.match(text) or re.search(unsafe, text):
        return "'" + re.sub(f"%|{unsafe}", lambda found: quote(found[0]), text)
    return text
