"""How many steered samples match their pattern, and what the pattern adds to a pass.

    python bench/quality/measure_patterns.py [--model causal] [--batch-size 1] [--fast]

Each pass draws twice from the same logits, with the pattern and without, so that the two times
differ in nothing else. They are the process's CPU time, on one thread, with int8 weights.
"""

import argparse
import re
import time
from collections import Counter
from datetime import date
from typing import Literal
from unittest.mock import patch

import torch
from pydantic import BaseModel, Field, ValidationError

from dlmengine import Engine, Pack
from dlmengine.samplers.batch import sample_tokens


class Review(BaseModel):
    sentiment: Literal["good", "bad", "mixed"]
    stars: int = Field(ge=1, le=5)


class Person(BaseModel):
    name: str = Field(max_length=30)
    age: int | None = Field(None, ge=0, le=120)


class Tags(BaseModel):
    tags: list[str] = Field(min_length=2, max_length=4)


class Event(BaseModel):
    day: date
    host: Person


class Price(BaseModel):
    code: str = Field(pattern=r"^[A-Z]{3}$")
    amount: float = Field(gt=0, lt=1000)
    paid: bool


FORMS = [
    ("A review of the hotel, as JSON: ", Review),
    ("A person, as JSON: ", Person),
    ("Tags for a holiday photo, as JSON: ", Tags),
    ("A party, as JSON: ", Event),
    ("A price and its currency code, as JSON: ", Price),
    ("Was the film good? ", r"(Yes|No), because [a-z ]+\."),
    ("Our phone number is ", r"\(\d{3}\) \d{3}-\d{4}"),
    ("Three words for this day: ", r"\w+, \w+ and \w+"),
    ("One sentence about the weekend: ", r"[A-Z][^.\n]{10,60}\."),
    ("Write to me at ", r"[a-z]+@[a-z]+\.(com|org)"),
]
CHEERFUL = ["What a wonderful day!", "I love this so much.", "Everything went beautifully."]
GLOOMY = ["What a dreadful day.", "I hate this so much.", "Everything went badly."]


def is_valid(form, text):
    if isinstance(form, str):
        return re.fullmatch(form, text) is not None
    try:
        return bool(form.model_validate_json(text, strict=True))
    except ValidationError:
        return False


def mean_difference(engine, pole):
    """Any steering will do, so this takes the quickest: the middle layer's, at the last token."""
    layer = engine.model.spec.depth // 2
    toward, away = (
        torch.stack([engine.states(text, [layer])[layer][0, -1] for text in texts]).mean(0)
        for texts in (CHEERFUL, GLOOMY)
    )
    return Pack.from_vectors({pole: {layer: toward - away}})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--samples", type=int, default=25, help="of each pattern")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--fast", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    engine, pole = Engine.load(arguments.model, device="cpu", weights="int8"), "positive"
    engine.pack = engine.pack or mean_difference(engine, pole)
    totals, spent, order = Counter(), Counter(), ["plain", "constrained"]

    def timed(name, model, rows, features):
        constraints = [policy.constraint for policy, _ in rows]
        for policy, _ in rows if name == "plain" else ():
            policy.constraint = None
        start = time.process_time()
        result = sample_tokens(model, rows, features)
        spent[name] += time.process_time() - start
        for (policy, _), constraint in zip(rows, constraints, strict=True):
            policy.constraint = constraint
        return result

    def both(model, rows, features, plan):
        order.reverse()  # the second finds the head in the CPU's cache
        return {name: timed(name, model, rows, features) for name in order}["constrained"]

    for prompt, form in FORMS:
        keywords = {"regex" if isinstance(form, str) else "schema": form, "fast": arguments.fast}
        keywords |= {"steer": pole, "seed": 0, "length": arguments.length}
        engine.stream(prompt, **keywords)  # compiles it
        spent.clear()
        start = time.process_time()
        with patch("dlmengine.runtime.scheduler.sample_tokens", both):
            prompts = [prompt] * arguments.samples
            samples = engine.generate(prompts, batch_size=arguments.batch_size, **keywords)
        whole = time.process_time() - start
        own = {"with": whole - spent["plain"], "without": whole - spent["constrained"]}
        valid = sum(is_valid(form, sample.completion) for sample in samples)
        totals.update(own, valid=valid, samples=len(samples))
        print(
            f"{valid}/{len(samples)} {own['with'] / own['without']:.2f}× {samples[0].completion!r}"
        )
    ratio = totals["with"] / totals["without"]
    print(f"{totals['valid']} of {totals['samples']} valid. A pass takes {ratio:.2f}× as long.")


if __name__ == "__main__":
    main()
