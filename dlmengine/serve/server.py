"""uvicorn, as this package runs it."""

import logging
import socket

import uvicorn

from dlmengine.serve.access import Access, url_of
from dlmengine.serve.app import make_app
from dlmengine.serve.service import Service

logger = logging.getLogger(__name__)

BACKLOG = 4_096
# Longer than clients and load balancers keep a connection, so that it is they who close it.
KEEP_ALIVE_SECONDS = 75


class Server(uvicorn.Server):
    """It logs no request. On SIGTERM it takes no more, and finishes those in hand."""

    def __init__(self, service: Service, access: Access, name: str | None) -> None:
        config = uvicorn.Config(
            make_app(service, access, name),
            log_level="warning",
            access_log=False,
            lifespan="off",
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
        if self.service.taken:
            logger.info("Finishing the requests in hand. Ctrl-C drops them.")
        await super().shutdown(sockets)
