"""uvicorn, as this package runs it."""

import asyncio
import logging
import socket
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from dlmengine.serve.access import Access, url_of
from dlmengine.serve.app import make_app
from dlmengine.serve.service import Service

logger = logging.getLogger(__name__)

BACKLOG = 4_096
# Longer than clients and load balancers keep a connection, so that it is they who close it.
KEEP_ALIVE_SECONDS = 75
SEND_SECONDS = 20  # less than the 30 that Kubernetes waits after a SIGTERM


class SendTimeoutProtocol(H11Protocol):
    """Drops a client that stops reading. uvicorn would wait for it, even to shut down."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # pause on any unsent byte, as even one delays a close

    def pause_writing(self) -> None:
        super().pause_writing()
        self._deadline = asyncio.get_running_loop().call_later(SEND_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._deadline.cancel()


class Server(uvicorn.Server):
    """It logs no request. On SIGTERM it takes no more, and finishes those in flight."""

    def __init__(self, service: Service, access: Access, name: str | None) -> None:
        config = uvicorn.Config(
            make_app(service, access, name),
            log_level="warning",
            access_log=False,
            lifespan="off",
            http=SendTimeoutProtocol,
            ws="none",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self.service, self.name = service, name or service.engine.identity.id

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for url in map(url_of, sockets or ()):
            logger.info("Serving %s at %s/v1, with a playground at %s", self.name, url, url)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.service.in_flight:
            logger.info("Finishing the requests in hand. Ctrl-C drops them.")
        await super().shutdown(sockets)
