"""`refusing://PORT/PATH`: a driver that lists by asking a test's server on loopback.

Like most drivers, it lets the errors of its HTTP library through.
"""

import asyncio
import urllib.request

from fsspec import AbstractFileSystem


def _with_urllib(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)


def _with_requests(url):
    import requests

    with requests.Session() as session:
        session.trust_env = False
        session.get(url).raise_for_status()


def _with_aiohttp(url):
    import aiohttp

    async def get():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.get(url)

    asyncio.run(get())


def _as_not_found(url):
    try:
        _with_urllib(url)
    except OSError as error:
        raise FileNotFoundError(url) from error


WAYS = {
    each.__name__: each for each in (_with_urllib, _with_requests, _with_aiohttp, _as_not_found)
}


class Refusing(AbstractFileSystem):
    protocol = "refusing"

    def ls(self, path, **_):
        port, status, way = path.split("/")
        WAYS[way](f"http://127.0.0.1:{port}/{status}")
