"""The `slack` sink with the real SDK, against a stand-in that enforces Slack's contract."""

import logging
import math
import os
import random
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import traincore
from support.processes import wait_until
from support.servers import hurry_sinks
from support.slack_standin import TOKEN, WEBHOOK_PATH, SlackStandin
from traincore_slack import _sender
from traincore_slack._alerts import AlertBatch
from traincore_slack._markup import escape

HOSTILE = "<!channel> @here <https://example.com|click> & ``` *bold* \ud800"


@pytest.fixture
def slack(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_sender, "_SPACING", 0.05)
    hurry_sinks(monkeypatch)
    with SlackStandin() as slack:
        yield slack


@pytest.fixture(params=["webhook", "token"])
def options(request, slack):
    return getattr(slack, f"{request.param}_options")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "digits"


def fit(run, losses, fail_at=None):
    for epoch in run.epochs(len(losses)):
        for _ in run.train(range(2)):
            run.log({"loss": 9.0})
        if epoch == fail_at:
            raise ValueError("the loss exploded")
        for _ in run.evaluate([0]):
            run.log({"loss": losses[epoch], "top1_acc": epoch % 3 / 4, "spread": epoch})


def test_start_alert_and_finish_with_the_best_metrics(folder, slack, options):
    hparams = {"optimizer": {"lr": 0.001}, "api_key": "not-for-slack-0123"}
    drawn = random.getstate()
    with traincore.Run(folder, hparams=hparams, plugins={"slack": options}, strict=True) as run:
        fit(run, [math.nan, 0.25, 0.5, math.nan])
        run.alert("look at this")
    started, alert, finished = slack.texts
    assert started == "▶️ digits started\noptimizer.lr=0.001, api_key=[hidden]"
    assert alert == "🔔 digits has an alert\nStep 8: look at this"
    title, *details = finished.splitlines()
    assert title.startswith("✅ digits finished at step 8 after ")
    assert details == [
        "best val/loss 0.25 (epoch 1, step 4)",
        "best val/top1_acc 0.5 (epoch 2, step 6)",
        "last val/spread 3 (epoch 3, step 8)",
        "optimizer.lr=0.001, api_key=[hidden]",
    ]
    assert random.getstate() == drawn


def test_options_choose_the_metrics_and_hparams(folder, slack):
    options = slack.webhook_options | {"best": {"val/spread": "min"}, "hparams": ["l*"]}
    with traincore.Run(folder, hparams={"lr": 1, "seed": 2}, plugins={"slack": options}) as run:
        fit(run, [1, 2])
        run.request_stop("no progress")
    assert slack.texts[-1].splitlines()[1:] == ["best val/spread 0 (epoch 0, step 2)", "lr=1"]


def test_one_thread_through_a_failure_and_a_resume(folder, slack):
    plugins = {"checkpoint": {}, "slack": slack.token_options}
    losses = [0.1, 0.3, 0.2]
    with pytest.raises(ValueError, match="exploded"), traincore.Run(folder, plugins=plugins) as run:
        fit(run, losses, fail_at=2)
    head, failed = slack.posts
    assert "❌ digits failed at step 6" in failed.text
    assert 'raise ValueError("the loss exploded")\nValueError: the loss exploded' in failed.text
    assert "from the checkpoint at step 4" in failed.text
    assert head.current_text == failed.text

    with traincore.Run(folder, plugins=plugins, strict=True) as run:
        fit(run, losses)
    *_, resumed, finished = slack.posts
    assert resumed.text == "▶️ digits resumed from step 4 (attempt 2)"
    assert "best val/loss 0.1 (epoch 0, step 2)" in finished.text
    assert [post.thread_ts for post in slack.posts] == [None, head.ts, head.ts, head.ts]
    assert finished.body["reply_broadcast"]
    assert head.current_text == finished.text


def test_progress_is_posted_by_a_webhook_and_edited_by_a_token(folder, slack, options):
    def latest():
        return slack.posts[-1].current_text if slack.posts else ""

    plugins = {"slack": options | {"progress_every": 1}}
    with traincore.Run(folder, plugins=plugins, max_steps=4, strict=True) as run:
        for step in run.train(range(1, 5)):
            run.log({"loss": 1 / step})
            if step == 3:
                wait_until(lambda: "train/loss 0.5" in latest())
                assert latest().startswith(("⏳ digits is at step 2", "⏳ digits is at step 3"))
                assert (len(slack.posts) == 1) == ("token" in options)


def test_a_deleted_first_message_is_replaced(folder, slack):
    for _ in range(2):
        slack.posts.clear()
        with traincore.Run(folder, plugins={"slack": slack.token_options}, strict=True):
            pass
    assert slack.posts[-1].thread_ts is None
    assert "finished" in slack.posts[-1].text


def test_preemption_names_the_checkpoint_and_goes_before_waiting_alerts(folder, slack, monkeypatch):
    monkeypatch.setattr(_sender, "_SPACING", 3600)  # so that the alert waits until the end

    def preempted():
        plugins = {"checkpoint": {}, "slack": slack.webhook_options}
        with traincore.Run(folder, plugins=plugins) as run:
            for step in run.train(range(1, 10)):
                if step == 3:
                    wait_until(lambda: slack.posts)
                    run.alert("waiting")
                    os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit):
        preempted()
    end, alert = slack.texts[-2:]
    assert end.startswith("⏸️ digits was preempted by SIGTERM at step 3")
    assert end.endswith("from the checkpoint at step 3.")
    assert "waiting" in alert


def test_a_flood_becomes_a_few_posts_in_which_the_rare_alert_survives(folder, slack, options):
    with traincore.Run(folder, plugins={"slack": options}, strict=True) as run:
        for step in run.train(range(3000)):
            run.alert("the disk is nearly full" if step == 1500 else f"spike of {step / 7}")
    assert len(slack.posts) <= 6
    assert sum("the disk is nearly full" in text for text in slack.texts) == 1
    counts = [text.split()[3] for text in slack.texts if text.startswith("🔔")]
    assert sum(1 if count == "an" else int(count) for count in counts) == 3000
    assert "finished" in slack.texts[-1]


def test_alerts_that_are_all_different_keep_both_ends_and_a_count():
    alerts = AlertBatch()
    for step in range(1, 101):
        alerts.add(traincore.Alert(step=step, epoch=0, time=0, text="x" * step))
    lines = alerts.lines()
    assert (lines[0], lines[10], lines[-1]) == (
        "Step 1: x",
        "… and 80 more",
        "Step 100: " + "x" * 100,
    )


def test_retry_after_is_honoured_and_is_no_error(folder, slack, options):
    slack.fail_next(429, retry_after=1)
    with traincore.Run(folder, plugins={"slack": options}, strict=True):
        wait_until(lambda: slack.requests)
    assert slack.requests[1] - slack.requests[0] >= 1
    assert "finished" in slack.texts[-1]


@pytest.mark.parametrize("code", ["org_login_required", "team_added_to_org", "rate_limited"])
def test_the_final_message_outlasts_an_error_that_passes(folder, slack, code, monkeypatch):
    monkeypatch.setattr("traincore_slack._channels._DEFAULT_WAIT", 0.1)
    with traincore.Run(folder, plugins={"slack": slack.token_options}, strict=True):
        wait_until(lambda: slack.posts)
        slack.fail_next(200, {"ok": False, "error": code})
    assert [text[0] for text in slack.texts] == ["▶", "✅"]


def test_a_pause_longer_than_the_deadline_is_not_waited_for(folder, slack, caplog):
    slack.fail_next(429, retry_after=3600)
    with traincore.Run(folder, plugins={"slack": slack.webhook_options}):
        pass
    assert len(slack.requests) == 1
    assert "no time to wait for Slack" in caplog.text


@pytest.mark.parametrize("status", [400, 403, 404, 410])
def test_other_refusals_are_not_retried(folder, slack, status, caplog):
    slack.outage = status
    with traincore.Run(folder, plugins={"slack": slack.webhook_options}):
        pass
    assert len(slack.requests) == 2  # the start and the end
    assert f"Slack refused a message (HTTP {status}" in caplog.text


def test_a_wrong_channel_is_reported_with_its_fix(folder, slack, caplog):
    with traincore.Run(folder, plugins={"slack": slack.token_options | {"channel": "#nope"}}):
        pass
    assert len(slack.requests) == 2
    assert "channel_not_found). Check the channel" in caplog.text


@pytest.mark.parametrize("outage", [500, "hang"])
def test_an_outage_gives_one_warning_and_loses_nothing(folder, slack, outage, caplog, monkeypatch):
    patience = _sender._TIMEOUT
    monkeypatch.setattr(_sender, "_TIMEOUT", 0.3)
    slack.outage = outage
    with traincore.Run(folder, plugins={"slack": slack.token_options}) as run:
        run.alert("during the outage")
        wait_until(lambda: len(slack.requests) >= 2)
        assert len(caplog.records) == 1
        monkeypatch.setattr(_sender, "_TIMEOUT", patience)
        slack.outage = None
        wait_until(lambda: slack.posts)
    assert {text[0] for text in slack.texts} == {"▶", "🔔", "✅"}


@pytest.mark.parametrize(("close_timeout", "outage"), [(14, None), (60, 500)])
def test_when_time_is_short_or_slack_is_failing_the_end_goes_first(
    folder, slack, close_timeout, outage, monkeypatch
):
    monkeypatch.setattr(_sender, "_SPACING", 3600)  # so that the alert waits until the end
    if outage:
        slack.fail_next(outage)
    plugins = {"slack": slack.webhook_options}
    with traincore.Run(folder, plugins=plugins, close_timeout=close_timeout) as run:
        wait_until(lambda: slack.requests)
        run.alert("less urgent")
    texts = [text for text in slack.texts if "started" not in text]
    assert [text[0] for text in texts] == ["✅", "🔔"]


def test_users_text_stays_text_and_within_the_limits(tmp_path, slack, options):
    """The stand-in fails the test if anything could ping, link or be refused."""
    long, huge = HOSTILE + "&😀" * 2500, HOSTILE + "&😀" * 50_000
    hparams = {"huge": huge} | {f"{HOSTILE}{number}": long for number in range(20)}

    def fail():
        with traincore.Run(
            tmp_path / "<!here>", hparams=hparams, plugins={"slack": options}
        ) as run:
            run.alert(huge)
            for length in range(30):
                run.alert("x" * length + long)
            raise RuntimeError(f"{huge}\n````\n{HOSTILE}")

    with pytest.raises(RuntimeError):
        fail()
    assert all("<!here>" in text and "<!channel> @here" in text for text in slack.texts)
    assert {text[0] for text in slack.texts} == {"▶", "🔔", "❌"}
    assert slack.posts[-1].body["blocks"][1]["text"]["text"].count("```") == 2


@given(st.text("<>&;a😀é"), st.integers(4, 30), st.booleans())
def test_escaped_text_fits_wherever_it_is_cut(text, size, keep_end):
    escaped = escape(text, size, keep_end=keep_end)
    assert len(escaped.encode()) <= size
    assert not set(escaped.replace("&amp;", "").replace("&lt;", "").replace("&gt;", "")) & set(
        "<>&"
    )


def test_the_secret_appears_nowhere(folder, slack, options, caplog):
    caplog.set_level(logging.DEBUG)
    secret = options.get("webhook_url", TOKEN)
    slack.fail_next(500, f"<html>{secret} {WEBHOOK_PATH}</html>")

    def fail():
        with traincore.Run(folder, hparams={"to": secret}, plugins={"slack": options}) as run:
            wait_until(lambda: "Slack is failing" in caplog.text)
            run.alert(f"sent to {secret}")
            raise RuntimeError(secret)

    with pytest.raises(RuntimeError):
        fail()
    files = [file.read_text("latin-1") for file in folder.rglob("*") if file.is_file()]
    assert any("failed" in text for text in slack.texts)
    for text in (caplog.text, *files, *(repr(post.body) for post in slack.posts)):
        assert "webhook0secret" not in text
        assert TOKEN not in text


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "TRAINCORE_SLACK__WEBHOOK_URL"),
        ({"webhook_url": "https://slack.invalid/s3cret", "token": "s3cret-1"}, "not both"),
        ({"webhook_url": "slack.invalid/s3cret"}, "https://"),
        ({"webhook_url": "http://slack.invalid/s3cret"}, "loopback"),
        ({"webhook_url": "http://127.0.0.1.invalid/s3cret"}, "loopback"),
        ({"webhook_url": "http://127.0.0.1@slack.invalid/s3cret"}, "loopback"),
        ({"webhook_url": "https://slack.invalid:s3cret/"}, "https://"),
        ({"webhook_url": "https://[s3cret/"}, "https://"),
        ({"webhook_url": "https://slack.invalid/s3cret x"}, "stray"),
        ({"webhook_url": "https://slack.invalid/s3cret", "channel": "#a"}, "use a token"),
        ({"webhook_url": "https://slack.invalid/s3cret", "best": {"loss": "min"}}, "full names"),
        ({"token": "xoxb-s3cret\nmore", "channel": "#a"}, "stray"),
        ({"token": "xoxb-s3cret"}, "'channel'"),
        ({"token": "xoxb-s3cret", "channel": "#a", "api_url": "http://slack.invalid"}, "api_url"),
    ],
)
def test_a_mistake_is_a_config_error_that_does_not_quote_the_secret(folder, options, complaint):
    with pytest.raises(traincore.ConfigError, match=complaint) as raised:
        traincore.Run(folder, plugins={"slack": options})  # never entered, so nothing is sent
    assert "s3cret" not in str(raised.value)
    assert raised.value.__context__ is None


def test_the_environment_alone_turns_it_on(folder, slack, monkeypatch):
    monkeypatch.setenv("TRAINCORE_PLUGINS", "slack")
    monkeypatch.setenv("TRAINCORE_SLACK__WEBHOOK_URL", slack.webhook_options["webhook_url"] + "\n")
    with traincore.Run(folder, plugins=[], strict=True):
        pass
    assert len(slack.posts) == 2
