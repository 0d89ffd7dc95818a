"""`dlmengine serve` as a process of its own, with its clients on the same machine."""

import importlib
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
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
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "python_tests")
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


def test_throughput(case, servers):
    """Each client sends its next request once it has its answer. Short texts are the server's
    worst case, as its own work is by the request."""
    engine = Engine.load()
    clients, each, length = case.size((CLIENTS, 2, 8), (2, 1, 2))
    prompts, count = engine.core.recipe.sweep["prompts"], clients * each
    bodies = [
        {"prompt": prompts[i % len(prompts)], "steer": own_steering(i, engine.pack.poles)}
        for i in range(count)
    ]
    latencies, health, texts = [], [], {}

    def generate(number):
        requests = [
            Request(**body, seed=row_seed(number * count + i, 0)) for i, body in enumerate(bodies)
        ]
        started = time.perf_counter()
        samples = engine.generate(requests, length=length, batch_size=clients)
        seconds = time.perf_counter() - started
        texts["generate", number] = [sample.completion for sample in samples]
        return seconds

    def served(name, **fields):
        def ask(number, i):
            started = time.perf_counter()
            reply = server.complete(**bodies[i] | fields, seed=number * count + i, length=length)
            assert reply.status == 200
            return time.perf_counter() - started, reply

        def turn(number):
            started = time.perf_counter()
            asked = [pool.submit(ask, number, i) for i in range(count)]
            waits, replies = zip(*(future.result() for future in asked), strict=True)
            seconds = time.perf_counter() - started
            if name == "server":
                latencies.append(waits)
                texts[name, number] = [reply.texts[0] for reply in replies]
            return seconds

        return turn

    turns = {
        "generate": generate,
        "server": served("server"),
        "unsteered": served("unsteered", steer={}),
        "streamed": served("streamed", stream=True),
    }
    with servers.in_process("--batch-size", clients) as server, ThreadPoolExecutor(clients) as pool:
        label = f"{engine.core.identity.id}: {clients} clients × {each} requests of {length} tokens"
        case.time(label, in_turn(turns), rounds=10)

        load = [pool.submit(server.complete, **body, length=length) for body in bodies]
        while not health or not load[-1].done():
            started = time.perf_counter()
            assert server.call("/health").status == 200
            health.append(time.perf_counter() - started)
            time.sleep(0.02)

    case.ratio("generate", "server", at_least=0.9)
    case.ratio("generate", "streamed", at_least=0.9)
    case.ratio("server", "unsteered", at_most=1.02)
    case.figure("server", count * length / case.median("server"), " tokens/s")
    for percentile in (50, 99):  # the first round only warms up
        case.figure(f"latency p{percentile}", np.percentile(latencies[1:], percentile), " s")
    case.figure("slowest /health", 1000 * max(health), " ms")
    pairs = [(own, texts["generate", n]) for (name, n), own in texts.items() if name == "server"]
    case.figure("same text", 100 * np.mean([np.equal(*pair) for pair in pairs]), "%")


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
