"""A stand-in for Slack, on loopback, that enforces its documented contract.

with SlackStandin() as slack:
    traincore.Run(folder, plugins={"slack": slack.webhook_options})  # or token_options
    ...
    assert "finished" in slack.texts[-1]

Leaving the block fails if any request broke the contract, or could have pinged or linked.
"""

import html
import json
import re
import time
from collections import deque
from dataclasses import dataclass, field

from support.servers import Standin

TOKEN = "xoxb-0000-standin-Token0for0tests0only"
WEBHOOK_PATH = "/services/T000/B000/Standin0webhook0secret"
CHANNEL, CHANNEL_ID = "#training", "C0000000001"
_BURST = 5  # messages at once; then one a second


@dataclass
class Post:
    ts: str
    body: dict
    edits: list = field(default_factory=list)

    @property
    def text(self):
        """What a reader saw when it was posted."""
        return shown(self.body)

    @property
    def current_text(self):
        return shown([self.body, *self.edits][-1])

    @property
    def thread_ts(self):
        return self.body.get("thread_ts")


def shown(body):
    return html.unescape("\n".join(block["text"]["text"] for block in body["blocks"]))


class SlackStandin(Standin):
    def __init__(self):
        super().__init__()
        self.posts = []
        self.violations = []
        self.webhook_options = {"webhook_url": self.url + WEBHOOK_PATH}
        self.token_options = {"token": TOKEN, "channel": CHANNEL, "api_url": f"{self.url}/api/"}
        self._scripted = deque()
        self._allowance, self._allowance_time, self._limited_until = _BURST, time.monotonic(), 0

    def __exit__(self, *_):
        super().__exit__()
        assert not self.violations

    @property
    def texts(self):
        return [post.text for post in self.posts]

    def fail_next(self, status, body="", retry_after=None):
        self._scripted.append((status, body, retry_after))

    def _answer(self, method, path, headers, data):
        if (now := time.monotonic()) < self._limited_until:
            self.violations.append("a request came before Retry-After had passed")
        status, reply, retry_after = (
            self._scripted.popleft() if self._scripted else self._serve(path, headers, data)
        )
        if status != 429:
            return status, reply
        self._limited_until = now + retry_after
        return status, reply, ("Retry-After", retry_after)

    def _serve(self, path, headers, data):
        is_api = path.startswith("/api/")
        if not is_api and path != WEBHOOK_PATH:
            return 404, "no_service", None
        if is_api and headers.get("Authorization") != f"Bearer {TOKEN}":
            return _api_error("invalid_auth")
        body = json.loads(data)
        if problems := list(_problems(body)):
            self.violations += problems
            return _api_error("invalid_blocks") if is_api else (400, "invalid_payload", None)
        if path == "/api/chat.update":
            return self._update(body)
        if is_api and path != "/api/chat.postMessage":
            return _api_error("unknown_method")
        if is_api and body.get("channel") not in (CHANNEL, CHANNEL_ID):
            return _api_error("channel_not_found")
        if not self._is_within_rate():
            return 429, {"ok": False, "error": "ratelimited"} if is_api else "rate_limited", 1
        self.posts.append(post := Post(f"{1700000000 + len(self.requests)}.000100", body))
        return 200, {"ok": True, "channel": CHANNEL_ID, "ts": post.ts} if is_api else "ok", None

    def _update(self, body):
        if body.get("channel") != CHANNEL_ID:  # it takes no name
            return _api_error("channel_not_found")
        for post in self.posts:
            if post.ts == body.get("ts"):
                post.edits.append(body)
                return 200, {"ok": True, "channel": CHANNEL_ID, "ts": post.ts}, None
        return _api_error("message_not_found")

    def _is_within_rate(self):
        now = time.monotonic()
        self._allowance = min(self._allowance + now - self._allowance_time, _BURST)
        self._allowance_time = now
        if self._allowance < 1:
            return False
        self._allowance -= 1
        return True


def _api_error(code):
    return 200, {"ok": False, "error": code}, None


def _problems(body):
    blocks = body.get("blocks", [])
    if not 0 < len(body.get("text", "")) <= 4000 or len(blocks) > 50:
        yield "the text or the list of blocks has the wrong size"
    if body.get("parse") != "none" or body.get("link_names"):
        yield "names and addresses in the text would be linked"
    for block in blocks:
        if block["type"] != "section" or not 0 < len(block["text"]["text"]) <= 3000:
            yield "a block is no section, or has the wrong size"
        if block["text"]["type"] == "mrkdwn" and not block["text"].get("verbatim"):
            yield "names and addresses in a block would be linked"
    for text in (body.get("text", ""), *(block["text"]["text"] for block in blocks)):
        if found := re.search(r"[<>\ud800-\udfff]|&(?!amp;|lt;|gt;)", text):
            yield f"{found[0]!r} is not escaped"
