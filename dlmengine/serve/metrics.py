"""What /metrics tells Prometheus. No label holds anything that a client typed."""

import time
from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dlmengine.serve.service import Service

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/rewrite")
HUNG_UP = 499  # as nginx counts it


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self.service, self.registry = service, CollectorRegistry()
        counter = partial(Counter, namespace="dlmengine", registry=self.registry)
        histogram = partial(
            Histogram, namespace="dlmengine", registry=self.registry, buckets=SECONDS
        )
        self.requests = counter("requests", "Requests that have ended.", ["route", "status"])
        self.tokens = counter("tokens", "Tokens of answered requests.", ["kind"])
        self.seconds = histogram("request_seconds", "From arrival to the last byte.", ["route"])
        self.first_chunk = histogram("first_chunk_seconds", "From arrival to a stream's first.")
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        worker = self.service.worker
        yield CounterMetricFamily("dlmengine_passes", "Forward passes.", worker.passes)
        yield GaugeMetricFamily("dlmengine_rows_running", "Rows in the batch.", worker.running)
        yield GaugeMetricFamily("dlmengine_rows_waiting", "Rows in the queue.", worker.waiting)

    def count(self, usage: dict[str, int]) -> None:
        for kind in ("prompt", "completion"):
            self.tokens.labels(kind).inc(usage[f"{kind}_tokens"])

    def around(self, app: ASGIApp) -> ASGIApp:
        async def measured(scope: Scope, receive: Receive, send: Send) -> None:
            if (route := scope["path"]) not in ROUTES:
                return await app(scope, receive, send)
            started, status, parts, is_whole = time.perf_counter(), 0, 0, False

            async def sending(message: Message) -> None:
                nonlocal status, parts, is_whole
                status = message.get("status", status)
                if message["type"] == "http.response.body":
                    parts, is_whole = parts + 1, not message.get("more_body")
                    if parts == 1 and not is_whole:
                        self.first_chunk.observe(time.perf_counter() - started)
                await send(message)

            try:
                await app(scope, receive, sending)
            finally:
                self.requests.labels(route, status if is_whole else HUNG_UP).inc()
                if status == 200 and is_whole:
                    self.seconds.labels(route).observe(time.perf_counter() - started)

        return measured
