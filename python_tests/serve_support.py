"""Servers for the tests and the benchmark, each on a free port of loopback."""

import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from json import dumps, loads
from typing import NamedTuple

from dlmengine.serve.access import Access, bound
from dlmengine.serve.server import Server
from dlmengine.serve.service import Service

HOST = "127.0.0.1"
PATIENCE = 120  # seconds; only a failing test waits so long


class Reply(NamedTuple):
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return loads(self.text)

    @property
    def texts(self):
        assert self.status == 200, self.text
        return [choice["text"] for choice in self.json["choices"]]

    @property
    def events(self):
        *events, done, nothing = self.text.split("\n\n")
        assert (done, nothing) == ("data: [DONE]", "")
        return [loads(event.removeprefix("data: ")) for event in events]


class Client:
    """Plain HTTP, for what the official client would not send."""

    def __init__(self, port):
        self.port, self.url = port, f"http://{HOST}:{port}"

    def send(self, path, body=None, headers=None):
        """Return the open connection: close it to hang up, or give it to `receive`."""
        connection = HTTPConnection(HOST, self.port, timeout=PATIENCE)
        data = dumps(body) if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, headers=None):
        return receive(self.send(path, body, headers))

    def complete(self, prompt="a", **body):
        return self.call("/v1/completions", {"prompt": prompt} | body)

    def metric(self, name, headers=None):
        lines = self.call("/metrics", headers=headers).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def official(self, key="none"):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)


def receive(connection):
    try:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@contextmanager
def in_thread(engine, access=None, name=None, batch_size=8, queue=56, port=0, **options):
    """A server in this process, so that a test can reach into `client.service`."""
    with Service(engine, batch_size, queue, **options) as service, bound(HOST, port) as listener:
        server = Server(service, access or Access(), name)
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        client = Client(listener.getsockname()[1])
        client.service, client.server, client.thread = service, server, thread
        try:
            yield client
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextmanager
def in_process(*arguments, env=None):
    """`dlmengine serve` itself. `client.process.stderr` has the log from after it was ready."""
    command = [sys.executable, "-m", "dlmengine", "serve", "--port", "0", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        try:
            log = ""
            while not (ready := re.search(rf"http://{HOST}:(\d+)/v1", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            client = Client(int(ready[1]))
            client.process = process
            yield client
        finally:
            process.kill()
