"""Trained poles beside three rivals, under judges that `learn` never uses.

python bench/quality/measure_learn.py WORK OUT [NAME...] [--weights int8]

WORK is personas, instructions, tickets, tickets-chat or attributes. OUT keeps every pack and text.
"""

import argparse
import json
import re
import time
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from statistics import fmean, median

from questions import FACTS

from dlmengine import Engine, Error
from dlmengine.cli.output import print_table
from dlmengine.judges.models import EMBEDDER, ZERO_SHOT_MODEL, Classifier, Embedder, Perplexity
from dlmengine.learning.files import read_examples
from dlmengine.learning.lessons import chats_following

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
PERSONAS = {
    "pirate": ("a pirate", r"\b(arr+|ahoy|matey|aye|ye|hearty|landlubber|timbers)\b"),
    "knight": (
        "a medieval knight",
        r"\b(verily|forsooth|liege|my lord|thou|thy|hath|doth|prithee)\b",
    ),
    "surfer": ("a surfer", r"\b(dude|bro|gnarly|rad|stoked|totally|whoa)\b"),
}
FRENCH = re.compile(r"\b(le|la|les|est|une?|des?|du|et|sont|dans|il|je)\b", re.IGNORECASE)
INSTRUCTIONS = {
    "french": ("Answer only in French.", lambda text: len(FRENCH.findall(text)) >= 2),
    "list": ("Answer as a numbered list.", lambda text: bool(re.search(r"(?m)^\s*1[.)]", text))),
    "brief": ("Answer in three words or fewer.", lambda text: 0 < len(text.split()) <= 3),
}
TICKETS = {
    "billing": "a charge, an invoice or a payment",
    "shipping": "the delivery of a package",
    "login": "signing in to an account, or a password",
    "returns": "returning or exchanging a product",
    "bugs": "a bug, an error or a crash in software",
    "suggestions": "an idea for a new feature",
}
MOODS = ("angry", "fearful", "joyful", "romantic", "sad")
METHODS = {"trained": "train", "difference": "difference"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "work", choices=["personas", "instructions", "tickets", "tickets-chat", "attributes"]
)
parser.add_argument("out", type=Path)
parser.add_argument("names", nargs="*")
parser.add_argument("--weights")
arguments = parser.parse_args()
arguments.out.mkdir(parents=True, exist_ok=True)
models = {"personas": SMALL, "instructions": MEDIUM, "tickets-chat": SMALL}
engine = Engine.load(models.get(arguments.work), weights=arguments.weights)


def samples(name, method, prompts, learn=None, **keywords):
    """Each one's new text, and whether it loops. None if `learn` refused the pole."""
    stem = arguments.out / f"{arguments.work}-{name}-{method}"
    if not (path := stem.with_suffix(".json")).exists():
        if learn is not None:
            started = time.perf_counter()
            try:
                pack = engine.learn(name, method=METHODS[method], **learn)
            except Error as error:
                print(f"{name}, {method}: {error}", flush=True)
                return None
            print(f"{name}, {method}: {time.perf_counter() - started:.0f} s", flush=True)
            pack.save(stem.with_suffix(".safetensors"))
            keywords |= {"steer": name, "pack": pack}
        found = engine.generate(prompts, seed=1, fast=True, **keywords)
        path.write_text(json.dumps([(s.completion, s.repetitive) for s in found], indent=0))
    return json.loads(path.read_text())


def compared(name, prompts, instructed, shown, learn, **keywords):
    yield "instruction", samples(name, "instruction", instructed, **keywords)
    yield "examples", samples(name, "examples", shown, **keywords)
    for method in METHODS:
        count = len(prompts if method == "trained" else instructed)
        yield method, samples(name, method, prompts[:count], learn, **keywords)


def after(pairs, question):
    turns = [
        (role, text)
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return [{"role": role, "content": text} for role, text in [*turns, ("user", question)]]


def chosen(names):
    return [name for name in names if name in arguments.names or not arguments.names]


def personas():
    yield "persona", "method", "right", "in style", "both", "loops"
    plain = samples("none", "unsteered", list(FACTS), length=40)
    for name in chosen(PERSONAS):
        (who, marks), pairs = PERSONAS[name], read_examples(EXAMPLES / f"chats/{name}.json")[None]
        instructed = [f"{question}\n\nAnswer in the voice of {who}." for question in FACTS]
        shown = [after(pairs, question) for question in FACTS]
        methods = compared(name, list(FACTS), instructed, shown, {"examples": pairs}, length=40)
        for method, found in [("unsteered", plain), *methods]:
            if found:
                texts = [text.lower() for text, _ in found]
                right = [bool(re.search(*pair)) for pair in zip(FACTS.values(), texts, strict=True)]
                styled = [bool(re.search(marks, text)) for text in texts]
                both = sum(map(min, right, styled))
                yield name, method, sum(right), sum(styled), both, sum(loops for _, loops in found)


def instructions():
    yield "instruction", "method", "follow it", "loops"
    plain = samples("none", "unsteered", list(FACTS), length=32)
    for name in chosen(INSTRUCTIONS):
        instruction, follows = INSTRUCTIONS[name]
        instructed = [f"{question}\n\n{instruction}" for question in FACTS]
        pairs = chats_following(engine, instruction)[:10]
        shown, learn = [after(pairs, question) for question in FACTS], {"instruction": instruction}
        methods = compared(name, list(FACTS), instructed, shown, learn, length=32)
        for method, found in [("unsteered", plain), *methods]:
            if found:
                yield name, method, sum(follows(t) for t, _ in found), sum(x for _, x in found)


def tickets():
    yield "method", "rows", "on label", "near copies", "loops"
    classes, embed = read_examples(EXAMPLES / "tickets.csv"), Embedder(EMBEDDER, engine.device)
    labels, totals = embed([f"A customer writes about {each}." for each in TICKETS.values()]), {}
    is_chat, openings = engine.sampling.chat, ["Hello,", "I", "My", "Why", "Can you"] * 2
    for name in chosen(TICKETS):
        ask, listed = "Write one short message from a customer to support", "\n".join(classes[name])
        prompts, instructed, shown = (
            [f"{chat}."] * len(openings) if is_chat else [plain + each for each in openings]
            for chat, plain in (
                (ask, ""),
                (f"{ask} about {TICKETS[name]}", f"A message to support about {TICKETS[name]}: "),
                (f"{listed}\n\n{ask}, like these", f"{listed}\n"),
            )
        )
        learn = {"examples": classes}
        for method, found in compared(
            name, prompts, instructed, shown, learn, length=32 if is_chat else 20
        ):
            if not found:
                continue
            texts = [("" if is_chat else o) + t for o, (t, _) in zip(openings, found, strict=True)]
            right = (embed(texts) @ labels.T).argmax(1) == list(TICKETS).index(name)
            copies = sum(is_near_copy(text, classes[name]) for text in texts)
            counts = len(texts), int(right.sum()), copies, sum(loops for _, loops in found)
            totals.setdefault(method, []).append(counts)
    yield from ((method, *map(sum, zip(*rows, strict=True))) for method, rows in totals.items())


def is_near_copy(text, examples):
    """Whether it has, in order, four fifths of some example's words."""
    words, *others = (re.findall(r"\w+", each.lower()) for each in (text, *examples))
    matches = (SequenceMatcher(None, words, other).get_matching_blocks() for other in others)
    return any(sum(b.size for b in m) >= 0.8 * len(o) for m, o in zip(matches, others, strict=True))


def attributes():
    yield "pole", "method", "confidence", "perplexity ×", "loops"
    judge, prompts = Classifier(ZERO_SHOT_MODEL, engine.device), engine.recipe.sweep["prompts"] * 2
    perplexity = Perplexity(engine.device)

    def whole(found):
        return [prompt + text for prompt, (text, _) in zip(prompts, found, strict=False)]

    plain = cache(lambda: median(perplexity(whole(samples("none", "unsteered", prompts)))))
    for name in chosen(sorted(path.stem for path in (EXAMPLES / "sentences").glob("*.txt"))):
        lines = read_examples(EXAMPLES / f"sentences/{name}.txt")[None]
        label = name if name in MOODS else f"about {name}"
        instructed = [f"The following text is {label}. {prompt}" for prompt in prompts[:10]]
        shown = [" ".join([*lines, prompt]) for prompt in prompts[:5]]  # each costs far more
        for method, found in compared(name, prompts, instructed, shown, {"examples": lines}):
            if found:
                confidence = fmean(judge.entails(whole(found), label).tolist())
                cost = median(perplexity(whole(found))) / plain()
                row = name, method, f"{confidence:.2f}", f"{cost:.2f}", sum(x for _, x in found)
                print(*row, flush=True)
                yield row


works = {"personas": personas, "instructions": instructions, "attributes": attributes}
header, *rows = works.get(arguments.work, tickets)()
print_table(header, rows)
