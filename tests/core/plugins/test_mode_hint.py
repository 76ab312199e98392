from dataclasses import dataclass

import pytest

from traincore import Run, hookimpl, option
from traincore._plugins.mode_hint import is_better_when_higher
from traincore_early_stopping import EarlyStopping

ACCURACY = {"monitor": "val/accuracy"}


@dataclass(kw_only=True)
class Strangers:
    monitor: str = option("val/f1", help="The metric.")
    mode: str = option("min", help="Whether lower or higher is better.")

    @hookimpl
    def on_run_start(self):
        pass


def test_plugins_that_minimise_one_accuracy_share_one_hint(tmp_path, caplog):
    run = Run(tmp_path, plugins={"checkpoint": ACCURACY, "early-stopping": ACCURACY})
    (hint,) = caplog.messages
    assert "'val/accuracy' looks better when higher" in hint
    assert "'checkpoint' and 'early-stopping'" in hint
    assert 'mode="max"' in hint
    assert run.plugins["checkpoint"].mode == "min"


@pytest.mark.parametrize("mode", [{}, {"mode": "min"}, {"mode": "max"}])
def test_any_mode_that_was_given_silences_it(mode, tmp_path, caplog):
    choices = [
        {"checkpoint": ACCURACY | mode},
        EarlyStopping(**ACCURACY, **mode),
        Strangers(**mode),
    ]
    for choice in choices:
        Run(tmp_path, plugins=[choice])
    assert len(caplog.messages) == (0 if mode else len(choices))


def test_a_mode_from_the_environment_or_a_file_counts_as_given(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("TRAINCORE_EARLY_STOPPING__MODE", "min")
    (config := tmp_path / "config.toml").write_text("[plugins.checkpoint]\nmode = 'min'")
    Run(tmp_path, plugins=[{"checkpoint": ACCURACY}, EarlyStopping(**ACCURACY)], config=config)
    assert not caplog.messages


def test_only_names_that_leave_no_doubt_are_taken_for_scores():
    higher = """accuracy acc val_acc acc1 acc@5 acc_top5 top1_accuracy accuracy/cifar f1/macro
        MulticlassF1Score BinaryAUROC roc_auc mIoU mAP mAP50-95 map_50 bleu rougeL psnr recall@10
        dice mean_reward episode_return exact_match win_rate r2"""
    others = """loss dice_loss DiceLoss loss/iou accuracy_drop acc_x map_size reward_std top1 score
        perplexity wer fid 1-accuracy neg_reward top1_error mixed_precision_skips mape access
        attack_success_rate steps_to_success"""
    assert [name for name in higher.split() if not is_better_when_higher(name)] == []
    assert [name for name in others.split() if is_better_when_higher(name)] == []
