"""schemathesis against the server's own /openapi.json: `make schema-check`."""

import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from serve_support import in_thread
from support import CHAT_TEMPLATE, add_tokenizer, copy_checkpoint, random_pack

from dlmengine import Engine


@pytest.mark.parametrize("family", ["roberta", "dream"])
def test_no_request_gets_a_5xx(tiny, tmp_path, caplog, family):
    folder = add_tokenizer(copy_checkpoint(tiny[family], tmp_path / family), CHAT_TEMPLATE)
    with in_thread(Engine.load(folder, random_pack(), "cpu"), context=32) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks", "not_a_server_error", "--max-examples", "200", "--seed", "0"]
        command += ["--phases", "coverage,fuzzing", "--no-shrink", "--suppress-health-check", "all"]
        assert subprocess.run(command, cwd=tmp_path, check=False).returncode == 0
        # A fault after a stream has begun has the status 200, but it is logged.
        assert not [record for record in caplog.records if record.levelname == "ERROR"]
        assert server.metric("dlmengine_passes_total") > 100  # so it got past the checks
        print(
            *(s for s in server.call("/metrics").text.splitlines() if "requests_total{" in s),
            sep="\n",
        )


def test_any_text_is_rewritten_or_refused(tiny_with_tokenizer):
    """schemathesis never guesses a pole's name, so none of its rewrites gets past the checks."""
    pieces = st.sampled_from(["not", "very", "good", "but", " ", ", ", ". ", "\n", "'", "[MASK]"])
    texts = st.lists(pieces | st.text(max_size=4), max_size=24).map("".join)
    statuses = Counter()
    with in_thread(Engine.load(tiny_with_tokenizer["roberta"], random_pack(), "cpu")) as server:

        @settings(max_examples=150)
        @given(texts, st.floats(0.01, 1), st.floats(-50, 50))
        def ask(text, share, strength):
            body = {"input": text, "share": share, "steer": {"positive": strength}, "seed": 0}
            reply = server.call("/v1/rewrite", body)
            assert reply.status in (200, 400), reply.text
            statuses[reply.status] += 1

        ask()
    assert statuses[200] > statuses[400]
