"""A pole's examples as tokens, and the drafts that the model writes while it learns."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dlmengine.errors import InputError
from dlmengine.learning.canvases import Example
from dlmengine.learning.examples import Item, rendered_ids, text_of
from dlmengine.learning.neutral import NEUTRAL, OPENINGS, QUESTIONS, REQUESTS
from dlmengine.learning.vocabulary import Vocabulary
from dlmengine.runtime import Row
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.steering import Pack
from dlmengine.tasks.requests import Request
from dlmengine.tasks.task import make_task

HELD_OUT_SHARE, MOST_HELD_OUT, LEAST_TO_HOLD_OUT = 0.1, 12, 5
CORPUS_TEXTS = 300  # on each side
DRAFT_TOKENS, REPLY_TOKENS = 20, 40
# Of a long text the first pieces are learned, since a step shows all that comes before its masks.
PIECE_TOKENS, PIECES = 40, 4


class Lesson(NamedTuple):
    """What one pole is trained and checked on."""

    sentences: tuple[list[str], list[str]]  # the texts of `examples` and of `against`
    examples: list[Example]
    held_out: list[Example]
    against: list[Example]
    neutral: list[Example]
    prompts: Sequence[str]  # for drafts
    is_chat: bool  # whether those go in the chat template
    scores: Tensor | None  # of the vocabulary, where the pole is a kind of text and not of reply
    is_corpus: bool = False  # whether both sides have enough texts to count words in


def lesson_of(
    engine: EngineProtocol, vocabulary: Vocabulary, own: list[Item], others: list[Item]
) -> Lesson:
    rng = random.Random(0)
    own, others = rng.sample(own, len(own)), rng.sample(others, len(others))
    count = min(max(round(HELD_OUT_SHARE * len(own)), 1), MOST_HELD_OUT)
    count *= len(own) >= LEAST_TO_HOLD_OUT
    examples, held_out, against = (
        _tokenized(engine, part) for part in (own[count:], own[:count], others)
    )
    sentences = list(map(text_of, own[count:])), list(map(text_of, others))
    if not isinstance(own[0], str):
        return Lesson(sentences, examples, held_out, against, [], QUESTIONS, True, None)

    def tokens(texts: Sequence[str]) -> list[list[int]]:
        return [engine.codec.plain_ids(f" {text}") for text in texts]

    sides, is_chat = (sentences[0], sentences[1] or list(NEUTRAL)), engine.sampling.chat
    if is_corpus := min(map(len, sides)) >= CORPUS_TEXTS:
        scores = vocabulary.scores_by_counts(*map(tokens, sides))
    else:
        scores = vocabulary.scores_by_similarity(*(tokens(side[:CORPUS_TEXTS]) for side in sides))
    neutral = _tokenized(engine, [" ".join(text.split()[:8]) for text in NEUTRAL])
    prompts = REQUESTS if is_chat else OPENINGS
    texts = sentences, examples, held_out, against, neutral
    return Lesson(*texts, prompts, is_chat, scores, is_corpus)


def chats_following(engine: EngineProtocol, instruction: Any) -> list[tuple[str, str]]:
    """The model's own replies under an instruction, each with a question that lacks it."""
    if not isinstance(instruction, str) or not instruction.strip():
        raise InputError(f"instruction must be text, not {instruction!r:.80}.")
    if not engine.sampling.chat:
        raise InputError(f"{engine.identity.id} is not a chat model, so it follows no instruction.")
    requests = [Request(f"{question}\n\n{instruction}") for question in QUESTIONS]
    rows = write(engine, requests, None, length=REPLY_TOKENS, chat=True, temperature=0.0)
    replies = [(row.sample().completion or "").strip() for row in rows]
    if not any(replies):
        raise InputError("The model's replies under this instruction are all empty.")
    return [pair for pair in zip(QUESTIONS, replies, strict=True) if pair[1]]


def without_false_ends(lesson: Lesson) -> Lesson:
    """The template ends every reply, also one that was only cut at `REPLY_TOKENS`."""
    examples, held_out = (
        [Example(prompt, target[: REPLY_TOKENS - 2]) for prompt, target in part]
        for part in (lesson.examples, lesson.held_out)
    )
    return lesson._replace(examples=examples, held_out=held_out)


def write(
    engine: EngineProtocol, requests: Sequence[Request], pack: Pack | None, **keywords: Any
) -> list[Row]:
    """Short samples, by the recipe's fast settings."""
    steps = {"steps": None} if engine.model.spec.block is None else {}
    keywords = {"length": DRAFT_TOKENS, "fast": True, **steps} | keywords
    options = engine.options(seed=0, pack=pack, keywords=keywords)
    tasks = [make_task(options, request, i) for i, request in enumerate(requests)]
    rows = sorted(engine.runner.finished(pack, tasks), key=lambda row: row.key)
    for row in rows:
        row.check()
    return rows


def example_of(row: Row) -> Example:
    """A finished row, up to and with its first end token."""
    tokens, ends = row.sample().tokens, row.codec.spec.end_ids
    last = next((at for at, token in enumerate(tokens) if token in ends), len(tokens))
    return Example(row.task.ids[: row.task.given], tokens[: last + 1])


def _tokenized(engine: EngineProtocol, examples: Sequence[Item]) -> list[Example]:
    codec, limit, found = engine.codec, engine.model.spec.max_length, []
    for number, example in enumerate(examples):
        rendered = rendered_ids(codec, example) if isinstance(example, str) else None
        if isinstance(example, str) and engine.sampling.chat and not rendered:
            example = ("user", REQUESTS[number % len(REQUESTS)]), ("assistant", example)
        if rendered:
            prompt, target, pieces = rendered[:1], rendered[1:], [rendered[1:]]
        elif isinstance(example, str):
            # A shifted model predicts nothing without a token before it.
            prompt = codec.opening or codec.start or codec.plain_ids("\n")[:1]
            target = codec.plain_ids(example)
            pieces = [target[at : at + PIECE_TOKENS] for at in range(0, len(target), PIECE_TOKENS)]
        else:
            ids, start = codec.chat_with_reply([{"role": r, "content": c} for r, c in example])
            prompt, target = ids[:start], ids[start:]
            pieces = [target]
        if (size := len(prompt) + len(target) + len(codec.closing)) > limit:
            raise InputError(
                f"{text_of(example)!r:.40}… has {size:,} tokens, past the model's limit of "
                f"{limit:,}. Put each sentence on a line of its own."
            )
        found += [Example(prompt, piece) for piece in pieces[:PIECES]]
    return found
