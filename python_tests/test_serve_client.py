"""The official client, against the command's own process."""

import os
import signal

import openai
import pytest
import torch
from serve_support import in_process
from support import WIDTH, random_pack

from dlmengine import Engine, Pack

# The client calls /v1/completions deprecated, as OpenAI's own models no longer use it.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]


def test_completions_from_launch_to_sigterm(tiny_with_tokenizer, tmp_path):
    folder, packs = tiny_with_tokenizer["roberta"], [random_pack()]
    packs.append(Pack.from_vectors({"mine": {1: torch.linspace(-1, 1, WIDTH)}}))
    flags = ["--model", folder, "--device", "cpu", "--batch-size", 1, "--name", "tiny"]
    for i, pack in enumerate(packs):
        pack.save(tmp_path / f"{i}.safetensors")
        flags += ["--pack", tmp_path / f"{i}.safetensors"]
    engine, steer = Engine.load(folder, packs[0].merge(packs[1]), "cpu"), {"sports": 2, "mine": 3}
    samples = engine.generate(["secret"] * 2, steer=steer, seed=7, length=12, ban_eos=True)
    wanted = [sample.completion for sample in samples]

    with in_process(*flags, "--ban-eos", env=os.environ | {"DLMENGINE_API_KEY": "key"}) as server:
        client, body = server.official("key"), {"prompt": "secret", "seed": 7, "max_tokens": 12}
        assert "tiny:mine" in [model.id for model in client.models.list()]
        assert client.models.retrieve("tiny:mine").owned_by == "dlmengine"

        reply = client.completions.create(model="tiny", n=2, extra_body={"steer": steer}, **body)
        openai.types.Completion.model_validate(reply.to_dict())
        assert [(c.text, c.finish_reason) for c in reply.choices] == [(w, "length") for w in wanted]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 24)

        body["model"], stop = "tiny:sports=2,mine=3", wanted[0][5:8]
        chunks = list(client.completions.create(stream=True, stop=stop, **body))
        assert "".join(c.choices[0].text for c in chunks) == wanted[0].partition(stop)[0]
        assert chunks[-1].choices[0].finish_reason == "stop"

        with pytest.raises(openai.AuthenticationError):
            server.official("wrong").completions.create(**body)
        with pytest.raises(openai.NotFoundError):
            client.completions.create(**body | {"model": "other"})
        with pytest.raises(openai.BadRequestError) as refused:
            client.completions.create(logprobs=2, **body)
        assert refused.value.param == "logprobs"

        stream = client.completions.create(n=4, stream=True, **body | {"max_tokens": 100})
        server.process.send_signal(signal.SIGTERM)
        assert sum(len(chunk.choices[0].text) for chunk in stream) == 400
        assert "secret" not in "".join(server.process.communicate())
        assert server.process.returncode == 0


@pytest.mark.network
def test_chat_with_smollm2():
    def chat(question, **options):
        messages = [{"role": "user", "content": question}]
        body = {"model": "causal", "messages": messages, "temperature": 0} | options
        reply = client.chat.completions.create(**body)
        openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
        [choice], streamed = reply.choices, {"stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(**body, **streamed, stream=True)
        pieces = [chunk.choices[0] for chunk in chunks]
        openai.types.chat.ChatCompletionChunk.model_validate(chunks[0].to_dict())
        assert pieces[0].delta.role == choice.message.role == "assistant"
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert (pieces[-1].finish_reason, last.usage) == (choice.finish_reason, reply.usage)
        return choice.message.content, choice.finish_reason, reply.usage.completion_tokens

    with in_process("--model", "causal", "--device", "cpu") as server:
        client, france = server.official(), "What is the capital of France?"
        assert chat(france) == ("The capital of France is Paris.", "stop", 7)
        assert chat(france, stop="of France is") == ("The capital ", "stop", 5)
        assert chat(france, max_completion_tokens=3) == ("The capital of", "length", 3)
        # Each face takes two tokens.
        assert chat("Repeat this: 🙂🙂🙂") == ("🙂🙂", "stop", 4)
