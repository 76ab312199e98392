"""Opens a Visdom server's page in a headless Chromium that can reach only loopback."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # numeric addresses too
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


@contextmanager
def visdom_page(browser, server, env, width=1400, height=1000):
    server.require_page()
    page = browser.new_page(viewport={"width": width, "height": height})
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    try:
        page.goto(f"{server.url}/env/{env}")
        yield page
    finally:
        page.close()
    assert [url for url in requested if not url.startswith((server.url, "data:", "blob:"))] == []
