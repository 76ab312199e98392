"""The hint for a metric that is plainly better when higher, but is monitored with no `mode`."""

import re
from collections import defaultdict
from collections.abc import Iterable

from traincore._plugins.options import is_default
from traincore._plugins.plugin import Plugin
from traincore._types.names import split_name
from traincore._utils.messages import warn

_HIGHER = re.compile(
    r"accuracy|f1|f1score|fscore|fbeta|auc|auroc|auprc|rocauc|m?iou|jaccard|(sacre)?bleu\d?|chrf"
    r"|rouge(\d|l|lsum)?|psnr|ssim|ndcg\d*|mrr\d*|mcc|r2|spearmanr?|pearsonr?|matthews|success"
)
# These have other meanings, as in `acc_x` or `map_size`, so they must end the name.
_HIGHER_IF_LAST = re.compile(r"(acc|m?ap|precision|recall|dice|reward|return|match|win)\d*")
_QUALIFIER = re.compile(r"\d+|(top)?\d*k?|at|macro|micro|weighted|mean|avg|score|rate|epoch|ema")
_LOWER = re.compile(
    r"loss(es)?|err(ors?)?|r?mse|mae|l[12]|nll|cost|penalty|regret|gap|drop|diff|delta|std|var"
    r"|variance|dist(ance)?|time|steps|neg(ative)?|minus|inv(erse)?|attack"
)


def hint_at_missing_modes(plugins: Iterable[Plugin]) -> None:
    """Warn once for each metric, however many plugins have it as their option `monitor`."""
    by_metric = defaultdict(list)
    for plugin in plugins:
        if is_default(plugin.instance, "mode") and plugin.instance.mode == "min":
            monitor = getattr(plugin.instance, "monitor", None)
            if isinstance(monitor, str) and is_better_when_higher(split_name(monitor)[1]):
                by_metric[monitor].append(repr(plugin.name))
    for monitor, names in by_metric.items():
        warn(
            f"{monitor!r} looks better when higher, but its lowest value counts as the best, "
            f'because no mode is set for {" and ".join(names)}. Set mode="max" there, or '
            'mode="min" if lower is better.'
        )


def is_better_when_higher(name: str) -> bool:
    """Whether a bare name leaves no doubt, as `top1_accuracy` does and `dice_loss` does not."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z\d]{2})(?=[A-Z])", " ", name).lower())
    if name.replace(" ", "").startswith(("-", "1-")) or any(map(_LOWER.fullmatch, words)):
        return False
    last = next((word for word in reversed(words) if not _QUALIFIER.fullmatch(word)), "")
    return any(map(_HIGHER.fullmatch, words)) or bool(_HIGHER_IF_LAST.fullmatch(last))
