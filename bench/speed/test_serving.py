"""`dlmengine serve` as a process of its own, with its clients on the same machine."""

import importlib
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from turns import in_turn

from dlmengine import Engine, Request
from dlmengine.samplers.random import row_seed

CLIENTS = 32
ROUTE = "/v1/completions"


@pytest.fixture
def servers(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "python_tests")
    return importlib.import_module("serve_support")


@pytest.fixture
def tiny_flags(servers, tmp_path):
    support = importlib.import_module("support")
    model = support.write_random_checkpoint(tmp_path / "model", support.TINY_ROBERTA)
    support.random_pack().save(pack := tmp_path / "pack.safetensors")
    return "--model", support.add_tokenizer(model), "--pack", pack, "--device", "cpu"


def own_steering(number, poles):
    """One to three attributes, each toward either pole, at a strength that no other request has."""
    chance = random.Random(number)
    pairs = chance.sample(list(zip(poles[::2], poles[1::2], strict=True)), 1 + number % 3)
    return {chance.choice(pair): chance.uniform(0.5, 2) for pair in pairs}


def text_of(reply, is_streamed):
    if not is_streamed:
        return reply.texts[0]
    return "".join(event["choices"][0]["text"] for event in reply.events)


def test_throughput(case, servers):
    """Each client sends its next request once it has its answer, and half of them stream. Short
    texts are hard on a server, as its own work is by the request."""
    engine = Engine.load()
    clients, each, length = case.size((CLIENTS, 2, 8), (2, 1, 2))
    prompts, count = engine.recipe.sweep["prompts"], clients * each
    bodies = [
        {"prompt": prompts[i % len(prompts)], "steer": own_steering(i, engine.pack.poles)}
        for i in range(count)
    ]
    latencies, health, generated, answered = [], [], [], []

    def generate(number):
        requests = [
            Request(**body, seed=row_seed(number * count + i, 0)) for i, body in enumerate(bodies)
        ]
        started = time.perf_counter()
        samples = engine.generate(requests, length=length, batch_size=clients)
        generated.extend(sample.completion for sample in samples)
        return time.perf_counter() - started

    def ask(body):
        started = time.perf_counter()
        text = text_of(server.complete(**body, length=length), body["stream"])
        return time.perf_counter() - started, text

    def serve(number, **fields):
        asked = [
            body | {"seed": number * count + i, "stream": i % 2 == 0} | fields
            for i, body in enumerate(bodies)
        ]
        started = time.perf_counter()
        waits, texts = zip(*pool.map(ask, asked), strict=True)
        if not fields:
            latencies.extend(waits)
            answered.extend(texts)
        return time.perf_counter() - started

    turns = {"generate": generate, "server": serve, "unsteered": partial(serve, steer={})}
    with servers.in_process("--batch-size", clients) as server, ThreadPoolExecutor(clients) as pool:
        engine.generate([Request(**body) for body in bodies[:clients]], length=2)  # to warm up
        load = [pool.submit(server.complete, **body, length=length) for body in bodies[:clients]]
        while not health or not load[-1].done():
            time.sleep(0.02)
            started = time.perf_counter()
            assert server.call("/health").status == 200
            health.append(time.perf_counter() - started)
        wait(load)

        label = f"{engine.identity.id}: {clients} clients × {each} requests of {length} tokens"
        case.time(label, in_turn(turns), rounds=10, warm_up=False)

    case.ratio("generate", "server", at_least=0.9)
    case.ratio("server", "unsteered", at_most=1.02)
    case.figure("server", count * length / case.median("server"), " tokens/s")
    for percentile in (50, 99):
        case.figure(f"latency p{percentile}", np.percentile(latencies, percentile), " s")
    case.figure("slowest /health", 1000 * max(health), " ms")
    case.figure("same text", 100 * np.equal(generated, answered).mean(), "%")


def test_overload(case, servers, tiny_flags):
    queue, statuses = case.size(64, 2), Counter()

    def play(number):
        started = time.perf_counter()
        sent = [server.send(ROUTE, {"max_tokens": 60}) for _ in range(10 * queue)]
        statuses.update(servers.receive(connection).status for connection in sent)
        return {"burst": time.perf_counter() - started}

    with servers.in_process(*tiny_flags, "--queue", queue, "--batch-size", queue // 2) as server:
        case.time(f"{10 * queue} requests at once, a queue of {queue}", play, 1, warm_up=False)
        assert server.complete().status == 200
    assert statuses.keys() == {200, 429}
    for status, count in sorted(statuses.items()):
        case.figure(f"status {status}", count, "")


def test_memory(case, servers, tiny_flags):
    """Lengths, steering and settings all vary. A third stream, and a tenth hang up."""
    parts, each, resident = 10, case.size(500, 5), []
    poles = importlib.import_module("support").random_pack().poles

    def ask(number):
        chance = random.Random(number)
        body = {"prompt": "ab" * chance.randrange(20), "max_tokens": chance.randint(1, 16)}
        body |= {"steer": own_steering(number, poles), "temperature": chance.random()}
        body |= {"cache": chance.choice([None, "dual"]), "stream": number % 3 == 0}
        connection = server.send(ROUTE, body)
        if number % 10 == 0:
            connection.close()
        else:
            assert servers.receive(connection).status == 200

    def play(number):
        started = time.perf_counter()
        for part in range(parts):
            list(pool.map(ask, range(part * each, (part + 1) * each)))
            resident.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
        return {"requests": time.perf_counter() - started}

    with servers.in_process(*tiny_flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        case.time(f"{parts * each} requests on a tiny model", play, 1, warm_up=False)
    case.record["resident MiB"] = resident
    for part in (2, parts):
        case.figure(f"after {part * each}", resident[part - 1], " MiB")
    case.figure("growth", resident[-1] / resident[1], "×", at_most=1.02)
