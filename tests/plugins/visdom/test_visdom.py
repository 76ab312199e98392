"""Real runs against real Visdom servers."""

import base64
import io
import math
import re
import shutil
import uuid
from contextlib import ExitStack, closing, suppress
from functools import cache
from http.client import HTTPConnection

import numpy as np
import PIL.Image
import pytest
import torch

import traincore
from support.processes import Child, run_child, run_script, wait_until
from support.servers import Standin, hurry_sinks
from support.visdom_page import chromium_tab, visdom_page
from support.visdom_server import VERSIONS, VisdomServer
from traincore_visdom import Visdom, _client, _pane_sync, _sink

MARKUP = '<img src=x onerror="window.ran = true"> & <b>$5$</b>'

on_both_versions = pytest.mark.parametrize("version", VERSIONS)


@pytest.fixture(autouse=True)
def _no_pause_between_rounds(monkeypatch):
    monkeypatch.setattr(_sink, "_SHORTEST_PAUSE", 0)
    hurry_sinks(monkeypatch)


@pytest.fixture(scope="module")
def shared_servers(tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def get(version):
            return stack.enter_context(VisdomServer(tmp_path_factory.mktemp("visdom"), version))

        yield get


@pytest.fixture
def version():
    return VERSIONS[0]


@pytest.fixture
def server(shared_servers, version):
    return shared_servers(version)


@pytest.fixture
def folder(tmp_path):
    """A run's folder whose name, and so whose environment, no other test has."""
    return tmp_path / f"run_{uuid.uuid4().hex[:8]}"


def start(folder, url, *, strict=True, hparams=None, **options):
    plugins = {"visdom": {"url": url, **options}}
    return traincore.Run(folder, plugins=plugins, hparams=hparams, strict=strict)


def train(run, steps):
    for _ in run.train(range(steps)):
        run.log({"loss": 1 / run.step})


def evaluate(run, values, name="val"):
    for _ in run.evaluate([0], name=name):
        run.log(values)


def losses(steps):
    return [(step, 1 / step) for step in range(1, steps + 1)]


def shown_losses(server, folder):
    return server.curves(folder.name).get("loss", {}).get("train")


def titles(server, env):
    return [pane["title"] for pane in server.panes(env)]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "traincore"]


class Proxy(Standin):
    """Passes requests on, unless its `refuse(body)` gives a status to answer with."""

    def __init__(self, server):
        super().__init__()
        self.refuse, self.refusals = lambda body: None, 0
        self._port = server.port

    def _answer(self, method, path, headers, body):
        if status := self.refuse(body):
            self.refusals += 1
            return status, "<html>No.</html>"
        with closing(HTTPConnection("127.0.0.1", self._port)) as upstream:
            upstream.request(method, path, body)
            response = upstream.getresponse()
            return response.status, response.read().decode()


# Curves


@on_both_versions
def test_each_metric_has_a_pane_with_a_trace_for_each_phase(server, folder):
    with start(
        folder, server.url, hparams={"optimizer": {"lr": 0.1}, "api_key": "s3cr3t-k3y"}
    ) as run:
        for epoch in run.epochs(2):
            for _ in run.train(range(2)):
                run.log(
                    {"loss": run.step, "grad/norm": [1.5, math.nan, -math.inf, 4][run.step - 1]}
                )
            evaluate(run, {"loss": 10 + epoch, "accuracy": 0.5})
    curves = server.curves(folder.name)
    assert curves["loss"] == {
        "train": [(1, 1), (2, 2), (3, 3), (4, 4)],
        "val": [(2, 10), (4, 11)],
        "epoch": [(2, 1.5), (4, 3.5)],
    }
    assert curves["accuracy"] == {"val": [(2, 0.5), (4, 0.5)]}
    assert curves["grad/norm"]["train"] == [(1, 1.5), (2, None), (3, None), (4, 4)]
    assert titles(server, folder.name) == ["run", "hparams", "loss", "grad/norm", "accuracy"]
    hparams = server.pane(folder.name, "hparams")["content"]
    assert re.findall("<td.*?>(.*?)</td>", hparams) == [
        "optimizer.lr",
        "0.1",
        "api_key",
        "[hidden]",
    ]
    assert "completed\nattempt 1\nstep 4" in server.status(folder.name)


def test_options_choose_group_smooth_and_scale_the_curves(server, folder):
    options = {
        "env": f"{folder.name}-chosen",
        "keys": ["train/*", "val/*"],
        "every": 2,
        "panes": {"players": ["train/loss_*", "score"]},
        "smoothing": 0.5,
        "log_scale": ["players"],
    }
    with start(folder, server.url, **options) as run:
        for _ in run.train(range(4)):
            run.log({"loss_g": 3 * run.step, "lr": 1})
        evaluate(run, {"score": 7})
    assert server.curves(options["env"]) == {
        "players": {
            "train/loss_g": [(2, 6), (4, 12)],
            "train/loss_g (smoothed)": [(2, 6), (4, pytest.approx(10))],
            "val/score": [(4, 7)],
        },
        "lr": {"train": [(2, 1), (4, 1)], "train (smoothed)": [(2, 1), (4, 1)]},
    }
    layouts = [server.pane(options["env"], name)["content"]["layout"] for name in ("players", "lr")]
    assert [layout["yaxis"]["type"] for layout in layouts] == ["log", "linear"]


def test_a_long_curve_is_thinned_and_keeps_its_spike(server, folder):
    with start(folder, server.url) as run:
        for _ in run.train(range(10_000)):
            run.log({"loss": 99.0 if run.step == 4321 else 1 / run.step})
    points = shown_losses(server, folder)
    assert len(points) <= 2000
    assert {(1, 1), (4321, 99), (10_000, 1e-4)} < set(points)


def test_the_environment_turns_it_on_and_the_weights_stay_the_same(server, folder, monkeypatch):
    def weights(folder):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with traincore.Run(folder, plugins=[], strict=True) as run:
            for _ in run.train(range(20)):
                loss = model(torch.randn(8, 4)).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log({"loss": loss, "weight": traincore.Histogram(model[1].weight)})
        return model[1].weight.tolist(), torch.get_rng_state().tolist()

    without = weights(folder.with_name("plain"))
    monkeypatch.setenv("TRAINCORE_VISDOM__URL", server.url)
    monkeypatch.setenv("TRAINCORE_VISDOM__LOG_SCALE", "true")
    monkeypatch.setenv("TRAINCORE_PLUGINS", "visdom")
    assert weights(folder) == without
    assert [step for step, _ in shown_losses(server, folder)] == list(range(1, 21))
    assert server.pane(folder.name, "loss")["content"]["layout"]["yaxis"]["type"] == "log"


# Media


@on_both_versions
def test_every_kind_of_media_arrives(server, folder):
    pixels = np.arange(5 * 7 * 3, dtype=np.uint8).reshape(5, 7, 3)
    audio = traincore.Audio(np.sin(np.arange(800.0)), sample_rate=8000, caption="a <tone>")
    media = {
        "picture": traincore.Image(pixels, caption="a ramp"),
        "spread": traincore.Histogram([0, 0, 0, 4], bins=2),
        "note": traincore.Text("1 < 2"),
        "rows": traincore.Table([["a&b", None]] * 1001, columns=["<x>", "y"]),
        "sound": audio,
    }
    with start(folder, server.url) as run:
        evaluate(run, {"note": traincore.Text("superseded")})
        train(run, 3)
        evaluate(run, media)

    def content(name):
        return server.pane(folder.name, f"val/{name}")["content"]

    assert "val/note, step 3" in titles(server, folder.name)
    shown = PIL.Image.open(io.BytesIO(server.png(folder.name, "val/picture")))
    assert np.array_equal(shown, pixels)
    assert content("picture")["caption"] == "a ramp"
    assert content("spread")["data"] == [{"type": "bar", "x": [1, 3], "y": [3, 1]}]
    assert content("note").endswith("\n1 &lt; 2</pre>")
    cells = re.findall("<t[hd] .*?>(.*?)</t[hd]>", content("rows"))
    assert cells == ["&lt;x&gt;", "y", *["a&amp;b", ""] * 1000]
    assert "The first 1,000 of 1,001 rows." in content("rows")
    assert base64.b64decode(re.search('base64,(.*?)"', content("sound"))[1]) == audio.wav()
    assert "a &lt;tone&gt;" in content("sound")


def test_media_under_ever_new_names_are_all_shown_but_only_the_newest_are_kept(
    server, folder, monkeypatch
):
    texts = [traincore.Text(f"text {number}") for number in range(10)]
    monkeypatch.setattr(_pane_sync, "_MAX_MEDIA_BYTES", 3 * texts[0].nbytes)
    with start(folder, server.url) as run:
        for number, text in enumerate(texts):
            run.log({f"t{number}": text})
        wait_until(lambda: len(server.panes(folder.name)) == 11)
        train(run, 1)
        wait_until(lambda: shown_losses(server, folder))
        server.post("close", eid=folder.name, win=None)
    kept = [f"run/t{number}, step 0" for number in (7, 8, 9)]
    assert sorted(titles(server, folder.name)) == ["loss", "run", *kept]


# Kills, restarts and outages

KILLED_AT_47 = """
import signal, sys, traincore
plugins = {"visdom": {"url": sys.argv[2]}, "checkpoint": {"every_steps": 40, "background": False}}
with traincore.Run(sys.argv[1], plugins=plugins, strict=True) as run:
    for _ in run.train(range(100)):
        while run.step == 48 and not run.resumed:
            signal.pause()
        run.log({"a": run.step + 1000 * run.resumed})
        if run.step == 10:
            run.log({"note": traincore.Text("early")})
        if run.step > 45:
            run.log({"after" if run.resumed else "superseded": 1})
"""


def test_after_a_kill_each_step_shows_once(server, folder):
    def superseded():
        return server.curves(folder.name).get("superseded", {}).get("train", ())

    script = run_script, KILLED_AT_47, folder, server.url
    with Child(*script):  # which is killed on the way out
        wait_until(lambda: len(superseded()) == 2)
    assert traincore.read_run(folder).status == "killed"
    assert server.curves(folder.name)["a"]["train"] == [(step, step) for step in range(1, 48)]

    second = run_child(*script)
    assert second.code == 0, second.output
    curves = server.curves(folder.name)
    assert curves["a"]["train"] == [(step, step + 1000 * (step > 40)) for step in range(1, 101)]
    assert curves["after"]["train"] == [(step, 1) for step in range(46, 101)]
    assert titles(server, folder.name) == ["run", "a", "train/note, step 10", "after"]


@on_both_versions
def test_curves_and_media_come_back_whole_after_the_server_restarts(version, folder, tmp_path):
    # With a login and a base path, so that these are tested on both versions too.
    login = {"username": "ada", "password": "pässword 1"}
    own = VisdomServer(tmp_path / "server", version, login=(*login.values(),), base_path="/plots")
    with own as server:
        with start(folder, f"{server.url}/", strict=False, **login) as run:
            evaluate(run, {"accuracy": 0.1, "note": traincore.Text("kept")})
            train(run, 3)
            wait_until(lambda: shown_losses(server, folder) == losses(3))
            server.post("save", data=[folder.name])
            evaluate(run, {"accuracy": 0.2})
            wait_until(lambda: len(server.curves(folder.name)["accuracy"]["val"]) == 2)
            train(run, 1)  # once this shows, the round that sent the accuracy is over
            wait_until(lambda: shown_losses(server, folder) == losses(4))
            server.restart()  # from a save that is out of date, in a pane that changes no more
            train(run, 1)
        server.restart()  # the run had it save
        assert shown_losses(server, folder) == losses(5)
        assert server.curves(folder.name)["accuracy"] == {"val": [(0, 0.1), (3, 0.2)]}
        assert "kept" in server.pane(folder.name, "val/note")["content"]

        info = traincore.SinkInfo(run_id="abc", run_folder=folder, folder=folder)
        with pytest.raises(_client.VisdomError, match=r"want a login\. Set the options 'username'"):
            Visdom(url=server.url).open_sink(info)
        with pytest.raises(_client.VisdomError, match="refused the login"):
            Visdom(url=server.url, username="ada", password="not the password").open_sink(info)
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if b"ssword 1" in path.read_bytes()] == []


def test_a_server_that_starts_late_or_restarts_empty_is_sent_everything(folder, tmp_path, caplog):
    server = VisdomServer(tmp_path / "server")
    with start(folder, server.url, strict=False) as run:
        train(run, 5)
        wait_until(lambda: warnings_in(caplog))
        with server:
            wait_until(lambda: shown_losses(server, folder) == losses(5))
            server.restart()
            wait_until(lambda: shown_losses(server, folder) == losses(5))  # with nothing logged
            run.log({"last": 1})
    assert f"No answer from a Visdom server at {server.url}" in warnings_in(caplog)[0]


def test_training_goes_on_while_the_server_answers_500(server, folder, caplog):
    with Proxy(server) as proxy, start(folder, proxy.url, strict=False) as run:
        train(run, 5)
        wait_until(lambda: shown_losses(server, folder))
        proxy.refuse = lambda body: b'"loss"' in body and 500
        train(run, 500)
        wait_until(lambda: proxy.refusals >= 2)
        [warning] = warnings_in(caplog)
        proxy.refuse = lambda body: None
    assert "status 500" in warning
    assert shown_losses(server, folder) == losses(505)


def test_training_goes_on_while_the_server_hangs(server, folder, caplog, monkeypatch):
    with start(folder, server.url, strict=False) as run:
        train(run, 5)
        wait_until(lambda: shown_losses(server, folder))
        with server.frozen(), monkeypatch.context() as patch:
            patch.setattr(_client, "TIMEOUT", 0.1)
            train(run, 500)
            wait_until(lambda: warnings_in(caplog))
            [warning] = warnings_in(caplog)
    assert "timed out" in warning
    assert shown_losses(server, folder) == losses(505)


def test_a_pane_that_is_too_large_for_a_proxy_holds_up_no_other(server, folder, caplog):
    with Proxy(server) as proxy:
        proxy.refuse = lambda body: len(body) > 10_000 and 413
        with start(folder, proxy.url) as run:
            run.log({"essay": traincore.Text("word " * 5000)})
            train(run, 3)
    assert shown_losses(server, folder) == losses(3)
    [warning] = warnings_in(caplog)
    assert "'run/essay, step 0' is too large" in warning


def test_another_kind_of_server_is_named_as_such(server, folder):
    info = traincore.SinkInfo(run_id="abc", run_folder=folder, folder=folder)
    with Proxy(server) as proxy:
        proxy.refuse = lambda body: 200
        with pytest.raises(_client.VisdomError, match="does not answer as Visdom does"):
            Visdom(url=proxy.url).open_sink(info)


def test_a_run_that_raises_is_shown_as_failed(server, folder):
    with suppress(ZeroDivisionError), start(folder, server.url) as run:
        train(run, 3)
        raise ZeroDivisionError("<oh>")
    assert f"{folder.name}: failed" in server.status(folder.name)
    assert "ZeroDivisionError: &lt;oh&gt;" in server.status(folder.name)
    assert shown_losses(server, folder) == losses(3)


# Names


@on_both_versions
def test_a_new_run_replaces_its_folders_old_panes_and_no_others(server, folder):
    def run_in(folder, name):
        with start(folder, server.url) as run:
            run.log({name: 1, f"{name} note": traincore.Text("")})

    text = [{"type": "text", "content": ""}]
    server.post("events", eid=folder.name, win="own", data=text, opts={"title": "the user's"})
    run_in(folder, "old")
    run_in(folder.parent / "elsewhere" / folder.name, "namesake")
    shutil.rmtree(folder)
    run_in(folder, "new")
    assert titles(server, folder.name) == [
        "the user's",
        *("run", "namesake", "run/namesake note, step 0"),
        *("run", "new", "run/new note, step 0"),
    ]


def test_runs_with_awkward_names_get_environments_of_their_own(server, tmp_path):
    before = set(server.envs())
    names = ["a b", "a+b", "a\\b", "a%b?#", "实验", "试验", "x" * 200, "x" * 201]
    for number, name in enumerate(names):
        with start(tmp_path / name, server.url) as run:
            run.log({"number": number})
    shown = [server.curves(env)["number"]["run"] for env in set(server.envs()) - before]
    assert sorted(shown) == [[(0, number)] for number in range(len(names))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "127.0.0.1:1"}, "'url' .* http://HOST:PORT"),
        ({"url": "ftp://127.0.0.1:1"}, "'url' .* http://HOST:PORT"),
        ({"url": "http://127.0.0.1:port"}, "'url' .* http://HOST:PORT"),
        ({"url": "http://127.0.0.1:1\n"}, "'url' .* http://HOST:PORT"),
        ({"url": "http://127.0.0.1:1/?token=hunter2"}, "'url' .* http://HOST:PORT"),
        ({"url": "http://ada:hunter2@127.0.0.1:1"}, "'url' .* 'username' and 'password'"),
        ({"env": "a/b"}, "'env' .* Try 'a-b-"),
        ({"env": ""}, "'env' .* Try 'run-"),
        ({"username": "ada"}, "'password' .* is needed"),
        ({"password": "hunter2"}, "'username' .* is needed"),
        ({"smoothing": 1}, "'smoothing' .* below 1"),
    ],
)
def test_a_mistake_in_the_options_is_named(options, message):
    plugin = Visdom(**options)
    with pytest.raises(traincore.ConfigError, match=message) as raised:
        plugin.validate()
    assert "hunter2" not in str(raised.value)


# The page


@pytest.fixture(scope="module")
def tab():
    with chromium_tab() as tab:
        yield tab


@on_both_versions
def test_the_page_draws_the_curves_and_shows_text_as_text(server, folder, tab):
    media = {
        MARKUP: traincore.Text(MARKUP),
        "rows": traincore.Table([[MARKUP]], columns=[MARKUP]),
        "picture": traincore.Image(np.eye(9), caption=MARKUP),
        "sound": traincore.Audio(np.zeros(4000), sample_rate=8000, caption=MARKUP),
        "spread": traincore.Histogram([1, 2, 3], bins=3),
    }
    with ExitStack() as stack:
        with start(folder, server.url, hparams={MARKUP: MARKUP}, keys=["[!e]*"]) as run:
            for _ in run.train(range(100)):
                run.log({"loss": math.inf if run.step == 50 else 1 / run.step})
            wait_until(lambda: shown_losses(server, folder))
            page = stack.enter_context(visdom_page(tab, server, folder.name))
            page.wait_for_selector(".scatterlayer .js-line")
            # The rest must reach the page while it is open.
            evaluate(run, {"loss": 0.5, **media})
            evaluate(run, {"loss": 0.7}, name="<b>$x$<b>")
        page.wait_for_function(
            """() => document.body.innerText.includes('completed')
                && document.querySelectorAll('.scatterlayer .point').length == 2
                && document.querySelectorAll('.barlayer .point').length == 3
                && document.querySelector('.content-image')?.naturalWidth == 9
                && document.querySelector('audio')?.duration == 0.5"""
        )
        lines = page.locator(".scatterlayer .js-line").evaluate_all(
            "lines => lines.map(line => line.getTotalLength()).filter(Boolean)"
        )
        assert len(lines) == 2  # either side of the gap
        assert min(lines) > 50
        assert page.locator(".legendtext").all_text_contents() == ["train", "val", "<b>$x$<b>"]
        assert page.locator(".content-text :is(pre, th, td)").all_text_contents().count(MARKUP) == 6
        assert page.locator("img[src=x]").count() == 0
        assert page.evaluate("window.ran") is None


def test_the_curves_follow_a_rewind_and_show_a_report(server, folder):
    plugins = {"checkpoint": {"every_steps": 2}, "visdom": {"url": server.url}}
    with traincore.Run(folder, plugins=plugins, strict=True) as run:
        train(run, 6)
    traincore.report(folder, {"loss": 0.5}, step=2, name="bench")
    traincore.rewind(folder, 4, skip_batches=1)
    with traincore.Run(folder, plugins=plugins, strict=True) as run:
        train(run, 6)
    mean = pytest.approx(sum(loss for _, loss in losses(5)) / 5)
    expected = {"train": losses(5), "epoch": [(5, mean)], "bench": [(2, 0.5)]}
    assert server.curves(folder.name)["loss"] == expected
