"""One call of an engine's route, which the driver makes itself or has a depot make."""

import aiohttp
import msgspec

from miles.secrecy import bearer

TIMED_OUT = TimeoutError.__name__
_READ_BYTES = 4 << 20


class Answer(msgspec.Struct, array_like=True):
    """What the engine answered. With a status of 0 it did not, and `text` is the name of the error."""

    status: int
    text: str
    is_json: bool = False


class Call(msgspec.Struct, array_like=True):
    """A POST of `body`, which is JSON, or a GET if there is none."""

    url: str
    key: str
    body: str | None
    timeout_s: float | None

    async def make(self, session: aiohttp.ClientSession) -> Answer:
        method, timeout = "POST" if self.body else "GET", aiohttp.ClientTimeout(total=self.timeout_s)
        headers, body = json_headers(self.key), self.body and self.body.encode()
        try:
            async with session.request(method, self.url, data=body, headers=headers, timeout=timeout) as reply:
                return Answer(reply.status, await reply.text(), reply.content_type == "application/json")
        except TimeoutError:
            return Answer(0, TIMED_OUT)
        except aiohttp.ClientError as error:
            return Answer(0, type(error).__name__)


def engine_session() -> aiohttp.ClientSession:
    """It has no time limit, since generation has none: the pool watches for an engine that goes silent."""
    # aiohttp ignores proxy variables. It must not reuse connections, which the server closes after 5 idle seconds.
    connector, no_limit = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=None)
    return aiohttp.ClientSession(connector=connector, timeout=no_limit, read_bufsize=_READ_BYTES)


def json_headers(key: str) -> dict[str, str]:
    return bearer(key) | {"Content-Type": "application/json"}
