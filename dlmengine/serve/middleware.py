"""Before every route: check the key and the body's size, and watch for a client that hangs up."""

import asyncio
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dlmengine.serve.access import Access, is_loopback
from dlmengine.serve.errors import ApiError

MOST_BODY_BYTES = 1 << 20
BODY_SECONDS = 60
# A load balancer has no key, and the playground asks for one itself.
OPEN_PATHS = ("/", "/health")


@dataclass
class AccessMiddleware:
    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._admit(request)
            body = await _body(request)
        except ApiError as error:
            await error.response()(scope, receive, send)
            return
        except ClientDisconnect:
            return

        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.ensure_future(self.app(scope, replay.get, send))
        # With the body read, the next message is the end: of the answer, or of the connection.
        ending = asyncio.ensure_future(receive())
        ending.add_done_callback(lambda _: answering.cancel())
        try:
            with suppress(asyncio.CancelledError):  # a hang-up, or a forced exit
                await answering
        finally:
            ending.cancel()

    def _admit(self, request: Request) -> None:
        key, headers = self.access.key, request.headers
        if key is not None and request.scope["path"] not in OPEN_PATHS:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "Send this server's API key as `Authorization: Bearer KEY`."
                raise ApiError(401, message, code="invalid_api_key")
        # A web page can point a name of its own at loopback, and so reach a server with no key.
        host = re.sub(r":\d+$", "", headers.get("host", "localhost")).strip("[]")
        if self.access.is_local_only and not is_loopback(host):
            raise ApiError(
                403,
                f"With no key, this server answers only as localhost, not as {host!r:.80}. "
                "Start it with --api-key or --no-api-key.",
            )


async def _body(request: Request) -> bytes:
    too_large = ApiError(413, f"A request's body may have {MOST_BODY_BYTES:,} bytes at most.")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    return bytes(body)
