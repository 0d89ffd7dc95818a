"""A pole's examples as tokens, and the drafts that the model writes while it learns."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dlmengine.errors import InputError
from dlmengine.learning.canvases import Example
from dlmengine.learning.examples import Chat, Item, rendered_ids, text_of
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
HISTORY_TOKENS, TEMPLATE_TOKENS = 600, 6  # in a teacher's prompt; of a template, for a message
MESSAGE_CHARACTERS = 600  # of each message there
# Under varied requests, a small model answers each one and forgets its earlier sentences.
ANOTHER = "Write another on that subject."
NO_THINKING = {"enable_thinking": False}  # or Qwen3's short drafts would be only thoughts


class Teacher(NamedTuple):
    """The unsteered model with the pole in its prompt, as earlier turns or as an instruction."""

    history: list[dict[str, str]]
    instruction: str = ""
    request: str = ""  # in place of any question

    def prompt(self, question: str) -> list[dict[str, str]]:
        question = self.request or question
        asked = f"{question}\n\n{self.instruction}" if self.instruction else question
        return [*self.history, {"role": "user", "content": asked}]


class Lesson(NamedTuple):
    """What one pole is trained and checked on."""

    sentences: tuple[list[str], list[str]]  # the texts of `examples` and of `against`
    examples: list[Example]
    held_out: list[Example]
    against: list[Example]
    prompts: Sequence[str]  # for drafts
    teacher: Teacher | None = None  # for a chat model
    scores: Tensor | None = None  # of the vocabulary, where the examples are sentences
    is_corpus: bool = False  # whether both sides have enough texts to count words in


def lesson_of(
    engine: EngineProtocol,
    vocabulary: Vocabulary,
    own: list[Item],
    others: list[Item],
    instruction: str | None = None,
) -> Lesson:
    rng = random.Random(0)
    own, others = rng.sample(own, len(own)), rng.sample(others, len(others))
    count = min(max(round(HELD_OUT_SHARE * len(own)), 1), MOST_HELD_OUT)
    count *= len(own) >= LEAST_TO_HOLD_OUT
    examples, held_out, against = (
        _tokenized(engine, part) for part in (own[count:], own[:count], others)
    )
    sentences = list(map(text_of, own[count:])), list(map(text_of, others))
    lesson = Lesson(sentences, examples, held_out, against, QUESTIONS)
    if instruction is not None:
        # The template ends every reply, also one that was only cut at `REPLY_TOKENS`.
        examples, held_out = (
            [Example(each.prompt, each.target[: REPLY_TOKENS - 2]) for each in part]
            for part in (examples, held_out)
        )
        return lesson._replace(
            examples=examples, held_out=held_out, teacher=Teacher([], instruction)
        )
    if not isinstance(own[0], str):
        return lesson._replace(teacher=Teacher(_history(engine, own[count:])))

    def tokens(texts: Sequence[str]) -> list[list[int]]:
        return [engine.codec.plain_ids(f" {text}") for text in texts]

    # Against other classes alone, a reply would lose the words that they all share.
    plain = list(NEUTRAL) if engine.sampling.chat or not others else []
    sides = sentences[0], plain + sentences[1]
    if is_corpus := min(map(len, sides)) >= CORPUS_TEXTS:
        scores = vocabulary.scores_by_counts(*map(tokens, sides))
    else:
        scores = vocabulary.scores_by_similarity(*(tokens(side[:CORPUS_TEXTS]) for side in sides))
    if engine.sampling.chat:
        chats = [_as_chat(own[count], REQUESTS[0]), *own[count + 1 :]]
        teacher = Teacher(_history(engine, chats), request=ANOTHER)
        return lesson._replace(prompts=REQUESTS, teacher=teacher, scores=scores)
    return lesson._replace(prompts=OPENINGS, scores=scores, is_corpus=is_corpus)


def neutral_examples(engine: EngineProtocol) -> list[Example]:
    return _tokenized(engine, [" ".join(text.split()[:8]) for text in NEUTRAL])


def chats_following(engine: EngineProtocol, instruction: Any) -> list[tuple[str, str]]:
    """The model's own replies under an instruction, each with a question that lacks it."""
    if not isinstance(instruction, str) or not instruction.strip():
        raise InputError(f"instruction must be text, not {instruction!r:.80}.")
    if not engine.sampling.chat:
        raise InputError(f"{engine.identity.id} is not a chat model, so it follows no instruction.")
    requests = [Request(Teacher([], instruction).prompt(question)) for question in QUESTIONS]
    rows = write(engine, requests, None, length=REPLY_TOKENS, chat=True, temperature=0.0)
    replies = [(row.sample().completion or "").strip() for row in rows]
    if not any(replies):
        raise InputError("The model's replies under this instruction are all empty.")
    return [pair for pair in zip(QUESTIONS, replies, strict=True) if pair[1]]


def write(
    engine: EngineProtocol, requests: Sequence[Request], pack: Pack | None, **keywords: Any
) -> list[Row]:
    """Short samples, by the recipe's fast settings."""
    steps = {"steps": None} if engine.model.spec.block is None else {}
    usual = {"length": DRAFT_TOKENS, "fast": True, "chat_template_kwargs": NO_THINKING}
    keywords = usual | steps | ({} if engine.model.key_shapes else {"cache": None}) | keywords
    options = engine.options(seed=0, pack=pack, keywords=keywords)
    tasks = [make_task(options, request, i) for i, request in enumerate(requests)]
    rows = sorted(engine.runner.finished(pack, tasks), key=lambda row: row.key)
    for row in rows:
        row.check()
    return rows


def chat_ids(engine: EngineProtocol, prompt: object) -> list[int]:
    return engine.codec.encode(prompt, True, False, NO_THINKING).ids


def example_of(row: Row) -> Example:
    """A finished row, up to and with its first end token."""
    tokens, ends = row.sample().tokens, row.codec.spec.end_ids
    last = next((at for at, token in enumerate(tokens) if token in ends), len(tokens))
    return Example(row.task.ids[: row.task.given], tokens[: last + 1])


def _as_chat(example: Item, request: str) -> Chat:
    if isinstance(example, str):
        return ("user", request), ("assistant", example)
    return example


def _messages(chat: Chat) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in chat]


def _history(engine: EngineProtocol, examples: Sequence[Item]) -> list[dict[str, str]]:
    """The last exchange of as many examples as fit."""
    left, history = min(HISTORY_TOKENS, engine.model.spec.max_length // 3), list[dict[str, str]]()
    for example in examples[:HISTORY_TOKENS]:
        exchange = tuple(
            (role, text[:MESSAGE_CHARACTERS]) for role, text in _as_chat(example, ANOTHER)[-2:]
        )
        size = sum(
            len(engine.codec.plain_ids(content)) + TEMPLATE_TOKENS for _, content in exchange
        )
        if size <= left and exchange[0][0] == "user":
            left, history = left - size, history + _messages(exchange)
    return history


def _tokenized(engine: EngineProtocol, examples: Sequence[Item]) -> list[Example]:
    codec, limit, found = engine.codec, engine.model.spec.max_length, []
    for number, example in enumerate(examples):
        rendered = rendered_ids(codec, example) if isinstance(example, str) else None
        if isinstance(example, str) and engine.sampling.chat and not rendered:
            example = _as_chat(example, REQUESTS[number % len(REQUESTS)])
        if rendered:
            prompt, target, pieces = (
                rendered[:1],
                rendered[1:],
                [rendered[1 : PIECE_TOKENS * PIECES]],
            )
        elif isinstance(example, str):
            # A shifted model predicts nothing without a token before it.
            prompt = codec.opening or codec.start or codec.plain_ids("\n")[:1]
            target = codec.plain_ids(example)
            pieces = [target[at : at + PIECE_TOKENS] for at in range(0, len(target), PIECE_TOKENS)]
        else:
            ids, start = codec.chat_with_reply(_messages(example), NO_THINKING)
            prompt, target = ids[:start], ids[start:]
            pieces = [target[: PIECE_TOKENS * PIECES]]
        if (size := len(prompt) + len(target) + len(codec.closing)) > limit:
            raise InputError(
                f"{text_of(example)!r:.40}… has {size:,} tokens, past the model's limit of "
                f"{limit:,}. Put each sentence on a line of its own."
            )
        found += [Example(prompt, piece) for piece in pieces[:PIECES]]
    return found
