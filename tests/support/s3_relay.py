"""A relay on loopback before the tests' S3 server, which lets a key expire or holds requests."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from support.s3_server import KEYS

SHORT_LIVED_KEYS = {"AWS_ACCESS_KEY_ID": "short-lived", "AWS_SECRET_ACCESS_KEY": "S3cret-for-now"}
_EXPIRED = b"<Error><Code>ExpiredToken</Code><Message>The token has expired.</Message></Error>"


class Relay(ThreadingHTTPServer):
    """Takes any key but `expired_key`. It never answers a request whose URL has `holds` in it."""

    def __init__(self, server, holds=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.target, self.holds, self.expired_key = server, holds, None
        self.is_holding, self.is_closed = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *_):
        self.is_closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed in the middle of requests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        relay = self.server
        if relay.holds and relay.holds in self.path:
            relay.is_holding.set()
            relay.is_closed.wait()
            self.close_connection = True
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if f"Credential={relay.expired_key}/" in self.headers["Authorization"]:
            status, headers, body = 400, [("Content-Length", len(_EXPIRED))], _EXPIRED
        else:
            status, headers, body = self._ask_the_server(body)
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

    def log_message(self, *_):
        pass

    def _ask_the_server(self, body):
        target = self.server.target
        kept = {"Range": self.headers["Range"]} if "Range" in self.headers else {}
        request = AWSRequest(self.command, target.url + self.path, kept, body)
        S3SigV4Auth(Credentials(*KEYS.values()), "s3", "us-east-1").add_auth(request)
        connection = http.client.HTTPConnection("127.0.0.1", target.port)
        try:
            connection.request(self.command, self.path, body, dict(request.headers))
            reply = connection.getresponse()
            headers = [each for each in reply.getheaders() if each[0] != "Transfer-Encoding"]
            return reply.status, headers, reply.read()
        finally:
            connection.close()
