"""Hiding the secrets that are written out in source code and in files of settings.

`redact` knows those that the run was given. These it has never seen, so they are guessed, and in
doubt hidden. `redact` does not learn them, since a wrong guess would then cut up the run's logs.
"""

import re

from traincore._utils.messages import HIDDEN, redact
from traincore._utils.secret_rules import is_secret, is_secret_name

_PRIVATE_KEY = re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----)(?s:.*?)(?=-----END|\Z)")
_TOKEN = re.compile(r"(?<=.)[A-Za-z0-9+/_-]{16,}")  # a diff's + or - in the first column stays
_ISSUED = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){4}|A[KS]IA[A-Z0-9]{16}")
_LONG_RUN = re.compile(r"[A-Za-z0-9+/]{12,}")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")

_HINT = re.compile(r"pass|secret|credential|webhook|authoriz|key|token", re.IGNORECASE)
_NAME = re.compile(r"[A-Za-z][\w-]*")
# After a letter that is no prefix of a string, ' is an apostrophe.
_QUOTED = re.compile(r"""("{3}|'{3}|"|(?<![ac-eg-qstv-z])')((?:\\.|(?!\1).)*)(\1|$)""")
_BARE = re.compile(r"""(["'\]]*\s*[=:]\s*|\s+)([^\s"'=:].*)""")
_ANY_SECRET = "q7Zx2Kp9Wm4Rt8Vb"  # a value that every name of a secret would hide
_MOST_NAMES = 10  # in one line, so that minified text takes no quadratic time


def hide_secrets(code: str, *, is_python: bool) -> str:
    """In Python only a string or a comment holds a secret. Elsewhere a value needs no quotes."""
    code = _PRIVATE_KEY.sub(rf"\1{HIDDEN}", redact(code))
    lines = (_hide_named(it, is_python) if _HINT.search(it) else it for it in code.split("\n"))
    return _TOKEN.sub(lambda it: HIDDEN if _looks_random(it[0]) else it[0], "\n".join(lines))


def _hide_named(line: str, is_python: bool) -> str:
    """Hide what follows a secret's name, as in `KEY = "x"`, `getenv("KEY", "x")` and `--key x`."""
    names = [name for name in _NAME.finditer(line) if is_secret(name[0], _ANY_SECRET)]
    if len(names) > _MOST_NAMES:
        return line[: names[0].end()] + HIDDEN
    spans = []
    literals = list(_QUOTED.finditer(line))
    for name in names:
        spans += [
            literal.span(2)
            for literal in literals
            if literal.start() >= name.end()
            and is_secret(name[0], literal[2])
            and not _is_variable(literal[2])
        ]
        before = line[: name.start()]
        is_text = "#" in before or any(it.start() < name.start() < it.end() for it in literals)
        if (is_text or not is_python) and (bare := _BARE.match(line, name.end())):
            is_assigned = bare[1].strip() or before.endswith("--")
            if is_assigned and is_secret(name[0], bare[2].strip()):
                spans.append(bare.span(2))
    return _cut_out(line, spans)


def _is_variable(text: str) -> bool:
    """As in `token = os.environ["HF_TOKEN"]`."""
    return bool(re.fullmatch(r"[A-Z]+(?:_[A-Z]+)+", text)) and is_secret_name(text)


def _cut_out(line: str, spans: list[tuple[int, int]]) -> str:
    kept, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            kept += [line[position:start], HIDDEN]
        position = max(position, end)
    return "".join(kept) + line[position:]


def _looks_random(token: str) -> bool:
    """Random text changes case, or between letters and digits, every two characters or so."""
    for run in _LONG_RUN.findall(token):
        if run.islower() and not run.isalnum():  # a path, or arithmetic
            continue
        lengths = [len(syllable) for syllable in _SYLLABLE.findall(run)]
        if len(run) < 3 * len(lengths) or sum(length <= 2 for length in lengths) >= 5:
            return True
    return bool(_ISSUED.search(token))
