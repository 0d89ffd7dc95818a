"""Requests among others: the one batch, the queue, hanging up, faults, and who may come in."""

import json
import socket
import threading

import pytest
from block_support import whole_checkpoint
from pydantic import ValidationError
from serve_support import HOST, PATIENCE, in_thread, receive, wait_until
from support import random_pack
from test_cli import run

from dlmengine import Engine
from dlmengine.runtime import Scheduler, runner, slots
from dlmengine.samplers.confidence import Confidence
from dlmengine.serve import middleware
from dlmengine.serve.access import Access, bound
from dlmengine.serve.bodies import Chat
from dlmengine.serve.incremental import IncrementalDecoder

ROUTE = "/v1/completions"
LONG = {"prompt": "a", "max_tokens": 100, "ban_eos": True}


@pytest.fixture(scope="module")
def engine(tiny_with_tokenizer):
    return Engine.load(tiny_with_tokenizer["roberta"], random_pack(), "cpu")


class Gate:
    """Holds the scheduler inside a pass until the test lets it go, and keeps each pass's rows."""

    def __init__(self, server, monkeypatch):
        self.server, self.passes, self.arrivals = server, [], 0
        self._permits, step = threading.Semaphore(0), Scheduler.step

        def held(scheduler):
            if threading.current_thread().name != "scheduler":
                return step(scheduler)
            self.arrivals += 1
            assert self._permits.acquire(timeout=PATIENCE)
            self.passes.append(step(scheduler))
            return self.passes[-1]

        monkeypatch.setattr(Scheduler, "step", held)

    def send(self, body):
        """Return once the worker has been handed the request."""
        commands, was_idle = self.server.service.worker._commands, self.arrivals == len(self.passes)
        before = commands.qsize()
        connection = self.server.send(ROUTE, body)
        wait_until(
            lambda: self.arrivals > len(self.passes) if was_idle else commands.qsize() > before
        )
        return connection

    def open(self, passes=10**6):
        self._permits.release(passes)


@pytest.fixture
def gated(engine, monkeypatch):
    with in_thread(engine, batch_size=33, queue=3) as server:
        gate = Gate(server, monkeypatch)
        yield server, gate
        gate.open()


def test_a_request_gives_its_own_text_among_32_that_steer_differently(gated, engine):
    gate, poles = gated[1], engine.pack.poles
    bodies = [
        {
            "seed": i,
            "steer": {poles[i % 6]: 1 + i / 8},
            "temperature": 0.5 + i % 3,
            "length": 3 + i % 4,
        }
        for i in range(33)
    ]
    sent = [gate.send({"prompt": "ab" * (i % 5)} | body) for i, body in enumerate(bodies)]
    gate.open()
    for i, (body, connection) in enumerate(zip(bodies, sent, strict=True)):
        assert receive(connection).texts == [engine.generate("ab" * (i % 5), **body)[0].completion]
    # All joined the first one at its very next pass.
    assert [len(rows) for rows in gate.passes[:2]] == [1, 33]


def test_ten_times_the_queue_gets_answers_and_429s_while_health_answers(gated):
    server, gate = gated
    admitted = [gate.send({"n": 12, "max_tokens": 2}) for _ in range(3)]
    refused = [receive(c) for c in [server.send(ROUTE, {"stream": i % 2 == 0}) for i in range(30)]]
    assert {(r.status, r.headers["Retry-After"], r.json["error"]["code"]) for r in refused} == {
        (429, "1", "queue_full")
    }
    assert server.call("/health").json == {"status": "ok"} and not gate.passes
    gate.open()
    assert [len(receive(connection).texts) for connection in admitted] == [12] * 3
    assert server.complete(max_tokens=1).status == 200
    counted = 'dlmengine_requests_total{route="/v1/completions",status="%d"}'
    assert (server.metric(counted % 200), server.metric(counted % 429)) == (4, 30)
    assert server.metric("dlmengine_passes_total") == len(gate.passes)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_hanging_up_frees_the_rows_running_or_waiting(gated, is_streamed):
    server, gate = gated
    leaving = gate.send(LONG | {"n": 35, "stream": is_streamed})
    staying = gate.send({"max_tokens": 3, "ban_eos": True})
    leaving.close()
    wait_until(lambda: server.service.worker._commands.qsize() == 2)
    gate.open()
    assert len(receive(staying).texts[0]) == 3
    assert [len(rows) for rows in gate.passes[1:]] == [1, 1, 1]
    assert server.metric('dlmengine_requests_total{route="/v1/completions",status="499"}') == 1
    assert server.service.in_flight == server.metric("dlmengine_rows") == 0
    wait_until(lambda: not server.service.worker._callbacks)  # it replies first, then forgets


def raising_for(length, function, size):
    def broken(*arguments, **options):
        if length in size(*arguments):
            raise KeyError("a fault")
        return function(*arguments, **options)

    return broken


@pytest.mark.parametrize(
    "fault", ["overflow", "no room", "in a pass", "in the sampler", "in the text"]
)
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_request_that_fails_takes_no_batchmate_with_it(
    gated, engine, monkeypatch, caplog, fault, is_streamed
):
    (server, gate), bad = gated, {"prompt": "secret", "max_tokens": 17, "stream": is_streamed}
    wanted = [engine.generate("a", seed=seed, length=6)[0].completion for seed in (0, 1)]
    status, words = 500, "KeyError"
    if fault == "overflow":
        edit = slots.Slots.edit

        def overflowing(self, row, step, x, layer, tokens):
            edit(self, row, step, x, layer, tokens)
            x.masked_fill_(x.abs() > 1e6, float("inf"))

        monkeypatch.setattr(slots.Slots, "edit", overflowing)
        bad, status, words = bad | {"steer": {"sports": 1e9}}, 400, "Lower the steering strength"
    elif fault == "no room":
        monkeypatch.setattr(slots, "free_memory", lambda device: 0)
        bad, status, words = bad | {"cache": "dual"}, 400, "A cache for"
    elif fault == "in a pass":
        sizes = lambda scheduler, rows: [len(row.policy.masks) for row in rows]  # noqa: E731
        monkeypatch.setattr(Scheduler, "features", raising_for(17, Scheduler.features, sizes))
    elif fault == "in the sampler":
        sizes = lambda policy, *_: [len(policy.masks)]  # noqa: E731
        monkeypatch.setattr(Confidence, "_count", raising_for(17, Confidence._count, sizes))
        bad |= {"threshold": 0.5}
    else:
        sizes = lambda decoder: [len(decoder.row.policy.masks)]  # noqa: E731
        monkeypatch.setattr(
            IncrementalDecoder, "update", raising_for(17, IncrementalDecoder.update, sizes)
        )

    good = [{"prompt": "a", "seed": seed, "max_tokens": 6} for seed in (0, 1)]
    sent = [gate.send(body) for body in (good[0], bad, good[1])]
    gate.open()
    first, failed, last = map(receive, sent)
    assert first.texts + last.texts == wanted
    assert failed.status == (200 if is_streamed else status)
    assert words in (failed.events[-1] if is_streamed else failed.json)["error"]["message"]
    assert ("a fault" in caplog.text) == (status == 500) and "secret" not in caplog.text
    assert server.call("/health").status == 200


def test_the_batch_grows_again_after_a_shortage_of_memory(gated, monkeypatch):
    (server, gate), features = gated, Scheduler.features

    def short(scheduler, rows, **options):
        if len(rows) > 2:
            raise MemoryError
        return features(scheduler, rows, **options)

    gate.open()
    for function, largest in ((short, 2), (features, 4)):
        monkeypatch.setattr(Scheduler, "features", function)
        assert len(server.complete(n=4, max_tokens=1).texts) == 4
        assert len(gate.passes[-1]) == largest


def test_only_a_model_that_no_longer_runs_is_unhealthy(engine, monkeypatch):
    def sizes(scheduler, rows):
        return [len(row.policy.masks) for row in rows]

    with in_thread(engine) as server:
        monkeypatch.setattr(Scheduler, "features", raising_for(2, Scheduler.features, sizes))
        assert (server.complete(max_tokens=2).status, server.call("/health").status) == (500, 200)
        monkeypatch.setattr(Scheduler, "features", lambda *_, **__: 1 / 0)
        assert server.complete().status == 500
        wait_until(lambda: server.call("/health").status == 503)
        assert server.complete().status == 503


def test_a_body_may_be_neither_too_large_nor_too_slow(engine, monkeypatch):
    most = middleware.MOST_BODY_BYTES
    with in_thread(engine) as server:
        assert server.call(ROUTE, '{"max_tokens": 1}'.ljust(most)).status == 200
        assert server.call(ROUTE, "", {"Content-Length": str(most + 1)}).status == 413
        chunked = server.call(ROUTE, iter([b" " * most, b" "]))
        assert chunked.status == 413 and "1,048,576 bytes" in chunked.json["error"]["message"]
        monkeypatch.setattr(middleware, "BODY_SECONDS", 0.01)
        assert server.call(ROUTE, "{", {"Content-Length": "2"}).status == 408


def test_a_key_guards_all_but_health_and_the_page(engine):
    with in_thread(engine, Access("right")) as server:
        for sent in ("", "Bearer", "Bearer wrong", "Bearer right2", "Basic right", "Bearer ríght"):
            assert server.call(ROUTE, {}, {"Authorization": sent}).status == 401
        paths = ("/", "/health", "/metrics", "/v1/models", "/openapi.json")
        assert [server.call(path).status for path in paths] == [200, 200, 401, 401, 401]
        headers = {"Authorization": "bearer right", "Host": "models.example"}
        assert {server.call(path, None, headers).status for path in paths} == {200}


@pytest.mark.parametrize("is_open", [False, True])
def test_with_no_key_only_local_names_are_answered(engine, is_open):
    with in_thread(engine, Access(is_open=is_open)) as server:
        for host in ("localhost:8000", "127.0.0.1", "[::1]:80", "[::1]"):
            assert server.call("/v1/models", None, {"Host": host}).status == 200
        for host in ("site.example:8000", "localhost.site.example", "127.0.0.1.site.example"):
            assert server.call("/v1/models", None, {"Host": host}).status == (
                200 if is_open else 403
            )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *((["--host", host], "Give --api-key") for host in ("0.0.0.0", "::", "", "0", "a.example")),
        (["--host", "0.0.0.0", "--api-key", ""], "visible ASCII"),
        (["--api-key", "a", "--no-api-key"], "There is a key"),
        (["--queue", -1], "--queue must be from 0"),
        (["--port", 70000], "--port must be from 0"),
        (["--temperature", -1], "temperature is -1"),
    ],
)
def test_a_launch_is_refused_before_anything_binds(monkeypatch, arguments, words):
    monkeypatch.delenv("DLMENGINE_API_KEY", raising=False)
    monkeypatch.setattr("dlmengine.cli.serve.bound", lambda *_: pytest.fail("It would bind."))
    assert words in run("serve", *arguments).status


@pytest.mark.parametrize("access", [Access("key"), Access(is_open=True)])
def test_a_key_or_the_flag_allows_another_host(access):
    assert access.check("0.0.0.0") is None and not access.is_local_only


def test_a_port_in_use_is_refused_before_the_model_loads():
    with bound("127.0.0.1", 0) as taken:
        taken.listen()
        result = run("serve", "--port", taken.getsockname()[1], "--model", "/no/such/model")
    assert "Cannot listen on 127.0.0.1" in result.status


def test_a_short_request_overtakes_those_as_long_as_the_context(engine, monkeypatch):
    monkeypatch.setattr("dlmengine.serve.service.RESERVED_TOKENS", 16)
    monkeypatch.setitem(runner.BATCH_TOKENS, "cpu", 50)
    with in_thread(engine, context=103) as server:
        gate = Gate(server, monkeypatch)
        *long, short = [gate.send(body) for body in (LONG, LONG, LONG | {"max_tokens": 4})]
        gate.open(5)
        assert len(receive(short).texts[0]) == 4
        gate.open()
        assert [len(receive(each).texts[0]) for each in long] == [100, 100]


def test_only_the_first_of_many_bad_messages_is_described():
    with pytest.raises(ValidationError) as raised:
        Chat.model_validate({"messages": [{}] * 1000})
    assert {error["loc"][1] for error in raised.value.errors()} == {0}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_client_that_stops_reading_holds_neither_the_queue_nor_a_shutdown(
    engine, monkeypatch, is_streamed
):
    monkeypatch.setattr("dlmengine.serve.server.SEND_SECONDS", 0.2)
    monkeypatch.setattr("dlmengine.serve.service.Service.as_text", lambda *_: "a" * 2**24)
    body = json.dumps({"max_tokens": 9, "echo": True, "stream": is_streamed})
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
    with in_thread(engine) as server, socket.create_connection((HOST, server.port)) as stalled:
        stalled.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        assert stalled.recv(12) == b"HTTP/1.1 200"
        server.server.should_exit = True  # as SIGTERM does
        server.thread.join(PATIENCE)
        assert not server.thread.is_alive() and server.service.in_flight == 0


def test_only_requests_with_one_salt_share_a_prefix(tmp_path):
    engine, counts = Engine.load(whole_checkpoint("causal", tmp_path / "a"), device="cpu"), []
    count = lambda _, inputs: counts.append(inputs[0].shape[:-1].numel())  # noqa: E731
    with in_thread(engine) as server, engine.model.blocks[0].register_forward_pre_hook(count):
        for salt in ("a", "a", "b"):
            assert server.complete("c" * 20, max_tokens=1, cache_salt=salt).status == 200
    assert counts == [20, 1, 20]
