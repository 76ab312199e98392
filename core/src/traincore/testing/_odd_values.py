"""Values that users do log, and that plugins tend not to expect."""

import math

import torch

from traincore._media import Audio, Histogram, Image, Table, Text
from traincore._run.run import Run
from traincore._types.records import Media

_NAMES = (
    *("a/b/c", "../outside", "/root", "with space", "comma,quote\"'", "new\nline", "<b>&amp;"),
    *("=1+1", "100%s {0}", "précision_損失_🔥", "step", "LOSS", ".", "n" * 256),
)
_NUMBERS = {
    "nan": math.nan,
    "infinity": math.inf,
    "minus_infinity": -math.inf,
    "huge": 1e300,
    "tiny": 5e-324,
    "integer": 2**62,
}
HPARAMS = {
    "nested": {"list": [1, "a", None], "empty": {}},
    "odd <name>?": "é\n",
    "long": "x" * 9000,
}


class FutureMedia(Media):
    """Stands for a kind that a later traincore, or another plugin, may add."""

    @property
    def nbytes(self) -> int:
        return 0


def log_odd_values(run: Run) -> None:
    """All in the first steps, and the NaN loss last, because a plugin may stop the run for it."""
    if run.step == 1:
        ramp = torch.linspace(0, 1, 48)
        run.log(dict.fromkeys(_NAMES, 0.5))
        run.log(
            {
                "image": Image(ramp.reshape(3, 2, 8), layout="CHW", caption="<i>é</i>"),
                "../histogram": Histogram(ramp),
                "text": Text("<script>\n*é*"),
                "table": Table([["a", math.nan], [None, 1]], columns=["x", "y"]),
                "audio": Audio(ramp, sample_rate=8000),
                "future": FutureMedia(),
            }
        )
        run.alert("<!here> é\n" * 3)
    elif run.step == 2:
        for _ in run.evaluate([None], name="media only"):
            run.log({"future": FutureMedia()})
    elif run.step == 3:
        run.log(_NUMBERS)
    elif run.step == 4:
        run.log({"loss": math.nan})
        for _ in run.evaluate([None]):
            run.log({"loss": math.nan, "accuracy": math.nan})
