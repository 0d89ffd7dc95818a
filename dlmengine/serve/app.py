"""The routes."""

import asyncio
import base64
import hashlib
import re
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.resources import files
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Response
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp

from dlmengine import __version__
from dlmengine.errors import Error
from dlmengine.serve.access import Access
from dlmengine.serve.bodies import Chat, Completion, Generating, Rewrite, Steered
from dlmengine.serve.catalog import Catalog
from dlmengine.serve.errors import HANDLED, ApiError, as_api_error, handle_error
from dlmengine.serve.incremental import IncrementalDecoder
from dlmengine.serve.metrics import Metrics
from dlmengine.serve.middleware import AccessMiddleware
from dlmengine.serve.replies import DONE, ChatReply, CompletionReply, RewriteReply, event
from dlmengine.serve.service import FORMS, Params, Service, Submission, seed_of
from dlmengine.steering.spelling import schedule_field, steer_field

UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def _until_answered() -> AsyncIterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


# It closes when the last byte is sent, or when the client hangs up.
Cleanup = Annotated[ExitStack, Depends(_until_answered)]


class Routes:
    """Their docstrings go into /openapi.json."""

    def __init__(self, service: Service, name: str | None) -> None:
        self.service, self.catalog, self.counts = service, Catalog(service, name), Metrics(service)
        # Of their own, so that patterns that are slow to compile hold up no other request.
        self.compilers = ThreadPoolExecutor(2, "compiler")

    async def completions(self, body: Completion, cleanup: Cleanup) -> Response:
        """Continue a prompt or, with `suffix`, fill a gap."""
        prompts, suffix = body.prompts, body.suffix
        return await self._answer(CompletionReply, body, cleanup, prompts, suffix, body.echo)

    async def chat(self, body: Chat, cleanup: Cleanup) -> Response:
        """Answer a conversation. A model with no chat template continues its text."""
        turns = [message.turn for message in body.messages]
        return await self._answer(ChatReply, body, cleanup, [turns])

    async def rewrite(self, body: Rewrite, cleanup: Cleanup) -> Response:
        """Change a few of a text's words, so that it leans toward `steer`."""
        texts = [body.input] if isinstance(body.input, str) else body.input
        keywords, name = {"temperature": body.temperature}, body.model or self.catalog.name
        params = Params(self._steer(body), "uniform", seed_of(body.seed), keywords)
        submission = self._reserve(cleanup, len(texts))
        rows = await asyncio.to_thread(self.service.rewrites, texts, params, body.share)
        decoders = [IncrementalDecoder(row, is_streamed=False) for row in rows]
        reply = RewriteReply(name, params.seed, decoders, 1, [""] * len(rows))
        return await self._whole(submission, reply)

    async def models(self) -> dict[str, Any]:
        """The model, and one more for each pole."""
        return {"object": "list", "data": self.catalog.cards()}

    async def model(self, model: str) -> dict[str, Any]:
        return self.catalog.card(model)

    async def health(self) -> dict[str, str]:
        """503 once the model no longer runs."""
        self._check_health()
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(generate_latest(self.counts.registry), media_type=CONTENT_TYPE_LATEST)

    async def playground(self) -> Response:
        page = files(__package__).joinpath("playground.html").read_text("utf-8")
        return HTMLResponse(
            page, headers={"Content-Security-Policy": _content_security_policy(page)}
        )

    def _check_health(self) -> None:
        if not self.service.worker.is_healthy:
            raise ApiError(503, "The model no longer runs. See the server's log, and restart it.")

    def _reserve(self, cleanup: ExitStack, choices: int) -> Submission:
        self._check_health()
        return cleanup.enter_context(self.service.reserve(choices))

    def _steer(self, body: Steered) -> dict[str, float | None]:
        named, given = self.catalog.steering(body.model), steer_field(body.steer)
        if both := named.keys() & given.keys():
            raise ApiError(400, f"Both model and steer name the pole {min(both)!r:.80}.", "steer")
        return named | given

    async def _answer(
        self,
        kind: type[CompletionReply],
        body: Generating,
        cleanup: ExitStack,
        prompts: list[Any],
        suffix: str | None = None,
        echo: bool = False,
    ) -> Response:
        options, service = body.stream_options, self.service
        if options.include_canvas and not body.stream:
            raise ApiError(400, "include_canvas needs stream.", "stream_options")
        steer, schedule = self._steer(body), schedule_field(body.schedule)
        params = Params(steer, schedule, seed_of(body.seed), body.keywords, body.cache_salt)
        submission = self._reserve(cleanup, len(prompts) * body.n)
        # A long prompt takes a while to tokenize, and /health must not wait for it.
        threads = self.compilers if params.keywords.keys() & FORMS else None
        run = asyncio.get_running_loop().run_in_executor
        rows = await run(threads, service.rows, prompts, body.n, params, suffix)
        decoders = [IncrementalDecoder(row, body.stream, options.include_canvas) for row in rows]
        echoes = [service.as_text(prompt) if echo else "" for prompt in prompts]
        reply = kind(body.model or self.catalog.name, params.seed, decoders, body.n, echoes)
        if body.stream:
            events = self._events(submission, reply, options.include_usage)
            return StreamingResponse(events, headers=UNBUFFERED, media_type="text/event-stream")
        return await self._whole(submission, reply)

    async def _whole(self, submission: Submission, reply: CompletionReply) -> Response:
        await submission.finish(reply.decoders)
        whole = reply.whole()
        self.counts.count(whole["usage"])
        return JSONResponse(whole)

    async def _events(
        self, submission: Submission, reply: CompletionReply, with_usage: bool
    ) -> AsyncIterator[str]:
        no_usage = {"usage": None} if with_usage else {}
        try:
            async for _ in submission.follow(reply.decoders):
                if events := "".join(event(chunk | no_usage) for chunk in reply.chunks()):
                    yield events
        except Error as failure:
            yield event(as_api_error(failure).body) + DONE
            return
        self.counts.count(usage := reply.usage)
        yield (event(reply.chunk([]) | {"usage": usage}) if with_usage else "") + DONE


def _content_security_policy(page: str) -> str:
    """A policy under which the page runs its own script and style, and reaches only this server."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, content in re.findall(r"<(script|style)[^>]*>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join(rules)


def make_app(service: Service, access: Access, name: str | None = None) -> ASGIApp:
    routes = Routes(service, name)
    # FastAPI's own pages load their scripts from another site.
    app = FastAPI(title="dlmengine", version=__version__, docs_url=None, redoc_url=None)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/rewrite")(routes.rewrite)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{model:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics", response_class=Response)(routes.metrics)
    app.get("/", include_in_schema=False)(routes.playground)
    for failure in HANDLED:
        app.add_exception_handler(failure, handle_error)
    return routes.counts.around(AccessMiddleware(app, access))
