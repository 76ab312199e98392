"""Opens a Visdom server's page in a headless Chromium that can reach only loopback."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # numeric addresses too
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium_tab():
    """Worth sharing: a new tab costs more than loading a page in it."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_FLAGS)
        yield browser.new_page(viewport={"width": 1400, "height": 1000})


@contextmanager
def visdom_page(tab, server, env):
    server.require_page()
    requested = []
    tab.on("request", lambda request: requested.append(request.url))
    try:
        tab.goto(f"{server.url}/env/{env}")
        yield tab
    finally:
        tab.goto("about:blank")
    assert [url for url in requested if not url.startswith((server.url, "data:", "blob:"))] == []
