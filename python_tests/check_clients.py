"""The real lm-evaluation-harness and LangChain, on steered models: `make client-check`."""

import json
from typing import Literal

import pytest
from langchain_openai import ChatOpenAI
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from pydantic import BaseModel, Field
from serve_support import in_process

from dlmengine import Engine
from dlmengine.harness import HarnessModel

DOCUMENTS = [
    {"text": "The film was", "choices": ["awful.", "wonderful."], "label": 1, "next": "wonderful"},
    {"text": "My day has been", "choices": ["great.", "terrible."], "label": 0, "next": "great"},
]
TASKS = {
    "multiple_choice": ({"doc_to_choice": "choices", "doc_to_target": "label"}, "acc"),
    "loglikelihood": ({"doc_to_target": " {{next}}"}, "perplexity"),
    "loglikelihood_rolling": ({"doc_to_target": "text"}, "word_perplexity"),
    "generate_until": (
        {"doc_to_target": "next", "generation_kwargs": {"until": ["."], "max_gen_toks": 4}},
        "exact_match",
    ),
}


class Review(BaseModel):
    sentiment: Literal["good", "bad"]
    stars: int = Field(ge=1, le=5)
    comment: str = Field(max_length=40)


def test_the_harness_runs_a_task_of_each_kind(tmp_path):
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    files = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    tasks = [
        {"task": kind, "output_type": kind, "doc_to_text": "text", **common, **own}
        | {"metric_list": [{"metric": metric}]}
        for kind, (own, metric) in TASKS.items()
    ]
    engine, accuracies = Engine.load(device="cpu", weights="int8"), {}
    for pole in ("positive", "negative"):
        model, manager = HarnessModel(engine, pole, draws=4), TaskManager(include_defaults=False)
        found = simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)
        assert all(
            f"{metric},none" in found["results"][kind] for kind, (_, metric) in TASKS.items()
        )
        accuracies[pole] = found["results"]["multiple_choice"]["acc,none"]
        first = {kind: rows[0]["filtered_resps"][0] for kind, rows in found["samples"].items()}
        expected = engine.score([("The film was", " awful."), "The film was"], pole, draws=4)
        scores = [first["multiple_choice"][0], first["loglikelihood_rolling"]]
        assert scores == pytest.approx(expected, abs=0.05)
        [sample] = engine.generate("The film was", steer=pole, length=4, temperature=0, stop=".")
        assert first["generate_until"] == sample.completion
    assert accuracies == {"positive": 1, "negative": 0}


def test_langchain_gets_structured_steered_output_from_the_default_server():
    with in_process("--weights", "int8", "--device", "cpu") as server:
        reviews = {}
        for pole in ("positive", "negative"):
            options = {
                "base_url": f"{server.url}/v1",
                "api_key": "none",
                "seed": 0,
                "temperature": 0,
            }
            chat = ChatOpenAI(model=f"roberta:{pole}", **options)
            reviews[pole] = chat.with_structured_output(Review).invoke("My review of the hotel: ")
        assert reviews["positive"].stars > reviews["negative"].stars, reviews
        assert "".join(chunk.content for chunk in chat.stream("I think this is", max_tokens=6))
        print(reviews)
