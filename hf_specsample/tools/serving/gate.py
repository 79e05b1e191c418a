"""What a request must pass before a route sees it. A route is cancelled when its client hangs up."""

import asyncio
import hmac
import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError

ANY = "*"
SILENCE = 60  # seconds, after which a client that has not finished its body gives up its place


@dataclass(frozen=True)
class Access:
    most_bytes: int  # in a body
    most_requests: int  # that run or wait
    host: str = "127.0.0.1"  # as the user spelt it
    is_local: bool = True  # it listens on loopback
    api_key: str | None = None
    origins: Sequence[str] = ()  # web pages that may call it

    def check(self, headers: Headers, path: str) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if ANY not in self.origins:
            if not self._is_own(_name_in(f"//{host}")):
                raise ApiError("Host", "that is not a name of this server; see --enable-cors", 403)
            if origin is not None and origin not in (*self.origins, f"http://{host}"):
                raise ApiError("Origin", "web pages may not call this server; see --enable-cors", 403)
        if self.api_key is not None and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()):
                raise ApiError(None, "the API key is missing or wrong", 401, "invalid_api_key")

    def _is_own(self, name: str) -> bool:
        """A web page can point a name of its own at this address, but it cannot then have the key."""
        if name in ("localhost", self.host.lower(), *map(_name_in, self.origins)):
            return True
        if not self.is_local and (self.api_key is not None or name == socket.gethostname().lower()):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self.is_local
        except ValueError:
            return False


class Gate:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_work, headers = scope["method"] == "POST", Headers(scope=scope)
        body = _Body(receive, int(headers.get("content-length", 0)))
        try:
            self._access.check(headers, scope["path"])
            if is_work and self._requests >= (most := self._access.most_requests):
                raise ApiError(None, f"the server has {most} requests already; see --max-requests", 429)
            self._requests += is_work
            try:
                await self._until_hang_up(scope, await body.read(self._access.most_bytes), receive, send)
            finally:
                self._requests -= is_work
        except ApiError as error:
            await body.refuse(error.response(), send)

    async def _until_hang_up(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, messages.get, send))
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            route.cancel()
            hang_up.cancel()


class _Body:
    def __init__(self, receive: Receive, announced: int) -> None:
        self._receive, self._announced, self._has_more = receive, announced, True

    async def read(self, most_bytes: int) -> bytes:
        body = bytearray()
        while max(len(body), self._announced) <= most_bytes:
            if not self._has_more:
                return bytes(body)
            try:
                body += await asyncio.wait_for(self._chunk(), SILENCE)
            except asyncio.TimeoutError:
                raise ApiError(None, f"no more of the body came for {SILENCE} s", 408) from None
        raise ApiError(None, f"the body is larger than {most_bytes:,} bytes; see --max-body-size", 413)

    async def refuse(self, response: Response, send: Send) -> None:
        """At once. The connection stays until the rest has come, or a client would see only a broken pipe."""
        await send(dict(type="http.response.start", status=response.status_code, headers=response.raw_headers))
        await send(dict(type="http.response.body", body=response.body, more_body=True))
        while self._has_more:
            await self._chunk()
        await send(dict(type="http.response.body"))

    async def _chunk(self) -> bytes:
        message = await self._receive()
        self._has_more = message.get("more_body", False)
        return message.get("body", b"")


def _name_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
