"""`dlmengine serve`."""

import signal
import sys
from functools import reduce
from typing import Annotated, Any

from typer import Option

from dlmengine.cli import options
from dlmengine.cli.jobs import cap_kernel_caches
from dlmengine.cli.sampling import with_sampling_flags
from dlmengine.limits import MAX_BATCH_SIZE, MAX_LENGTH, whole_number
from dlmengine.serve.access import KEY_VARIABLE, Access, bound

MOST_QUEUED = 100_000


@options.with_loading_flags
@with_sampling_flags
def serve(
    loading: dict[str, Any],
    packs: Annotated[
        list[str] | None,
        Option("--pack", help="Repeat to serve several as one. Default: the model's own."),
    ] = None,
    host: Annotated[str, Option(help="Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar=KEY_VARIABLE, help="Clients must send it.")
    ] = None,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Let anyone who can reach the host use it.")
    ] = False,
    name: Annotated[
        str | None, Option(help="What clients call the model. Default: its id.")
    ] = None,
    batch_size: Annotated[int, Option(help="Texts in one pass.")] = 64,
    batch_tokens: Annotated[
        int | None, Option(help="Tokens in one pass. Default: by the device.")
    ] = None,
    queue: Annotated[int, Option(help="Texts that may wait. Past them, a request gets 429.")] = 256,
    context: Annotated[
        int | None,
        Option(help="Tokens in a prompt and its new text. Default: the model's, up to 4096."),
    ] = None,
    graphs: options.Graphs = False,
    *,
    sampling: dict[str, Any],
) -> None:
    """Serve OpenAI's protocol, with each request steered in its own way.

    The sampling options are defaults, for the requests that do not name them.
    """
    access = Access(api_key, no_api_key)
    access.check(host)
    whole_number("--port", port, 0, 65_535)
    whole_number("--batch-size", batch_size, 1, MAX_BATCH_SIZE)
    whole_number("--queue", queue, 0, MOST_QUEUED)
    for flag, tokens in (("--context", context), ("--batch-tokens", batch_tokens)):
        if tokens is not None:
            whole_number(flag, tokens, 1, 16 * MAX_LENGTH)

    cap_kernel_caches()

    # A model can take minutes to load, so all that can be refused without it comes first.
    with bound(host, port) as listener:
        from dlmengine.engine import Engine
        from dlmengine.serve.server import Server
        from dlmengine.serve.service import Service
        from dlmengine.steering import Pack

        pack = reduce(Pack.merge, map(Pack.load, packs)) if packs else None
        engine = Engine.load(pack=pack, graphs=graphs, **loading)
        # uvicorn raises the signal again once it has finished the requests in hand.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with Service(engine, batch_size, queue, context, batch_tokens, sampling) as service:
            Server(service, access, name).run([listener])
