"""Requests, checked and made concrete."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

from dlmengine.errors import InputError
from dlmengine.limits import MAX_LENGTH, MAX_SEED, whole_number
from dlmengine.samplers import POLICIES, Rules
from dlmengine.samplers.constraint import Constraint
from dlmengine.samplers.policy import Policy
from dlmengine.samplers.random import fresh_seed, row_seed
from dlmengine.sampling import Sampling
from dlmengine.steering import Pack
from dlmengine.steering.schedule import (
    Schedule,
    Steer,
    SteeringSpec,
    checked_weights,
    named_strengths,
    resolve,
    steers_reply,
)
from dlmengine.tasks.guards import Guards
from dlmengine.tasks.patterns import Pattern, check_length, pattern_for, under_pattern
from dlmengine.tasks.requests import Request, own_keywords
from dlmengine.tasks.text import NO_THINKING, Codec, Encoded


@dataclass(frozen=True)
class Task:
    prompt: Any  # as its sample shows it
    chat: bool
    given: int  # tokens before the continuation
    ids: list[int]  # the whole canvas, with a mask wherever a token is wanted
    seed: int
    sampling: Sampling
    specs: list[SteeringSpec]
    codec: Codec
    rules: Rules
    overhang: int = field(default=0, kw_only=True)  # masks after `ids`, to end the last block
    # Where the prompt's last space was taken off. The token there must bring it back.
    space_at: int | None = field(default=None, kw_only=True)
    cache_salt: str = field(default="", kw_only=True)  # rows share a prefix only if it is the same
    pattern: Pattern | None = field(default=None, kw_only=True)

    def policy(self) -> Policy:
        kind = POLICIES[self.sampling.sampler]
        policy = kind(self.ids, self.seed, self.sampling, self.codec.spec, self.rules)
        if self.sampling.ban or self.sampling.no_repeat or self.space_at is not None:
            policy.allow = Guards(
                self.ids, self.sampling, self.codec, self.space_at, self.pattern
            ).allow
        if self.pattern is not None:
            end = len(self.ids) - len(self.codec.closing)
            policy.constraint = Constraint(*self.pattern, self.given, end, self.codec.spec.mask_id)
        return policy

    @property
    def size(self) -> int:
        return (len(self.ids) + self.overhang) * self.sampling.lanes

    @property
    def steer(self) -> dict[str, float]:
        return {spec.pole: spec.strength for spec in self.specs}


class Options(NamedTuple):
    """What the rows of one call share."""

    codec: Codec
    sampling: Sampling
    named: frozenset[str]  # the sampling keywords that the caller gave
    pack: Pack | None
    no_pack: str  # what to say if steering is asked for without one
    steer: Steer
    schedule: Schedule
    seed: int | None
    rules: Rules
    ask_chat: str | None = None  # the error for a text, if nothing says whether the model chats


def make_task(options: Options, request: Request, index: int = 0) -> Task:
    """Check a call's `index`-th row. This raises every error that a row's input can cause."""
    codec, own = options.codec, own_keywords(request)
    sampling = options.sampling.updated(own) if own else options.sampling
    check_stops(sampling, codec)
    prompt, head, chat = _encoded(options, request.prompt)
    _check_keywords(sampling, {*options.named, *own}, codec, chat)
    if chat and not sampling.ban_eos:
        sampling = sampling.model_copy(update={"stop": sampling.stop + options.rules.reply_ends})
    policy, length = POLICIES[sampling.sampler], _length(options, request, head)
    space_at = None
    if length and not chat and ends_in_space(prompt, codec):
        head = codec.encode(prompt[:-1], False, sampling.gaps).ids
        length, space_at = _length(options, request, head), len(head)
    pattern = None
    if sampling.regex is not None:
        pattern = pattern_for(sampling.regex, codec, [] if chat else head, space_at is not None)
        sampling = under_pattern(sampling, {*options.named, *own})
        length = _length(options, request, head, pattern.shortest)
        check_length(pattern, length, sampling)
    policy.check(head, length, sampling, codec.spec)
    ids = head + [codec.spec.mask_id] * length + codec.closing
    if codec.spec.mask_id not in ids:
        raise InputError("There is nothing to generate: length is 0 and no [MASK] is given.")
    seed, specs = seed_for(options, request, index), steering_for(options, request)
    if "positions" not in options.named and options.pack and steers_reply(options.pack, specs):
        sampling = sampling.model_copy(update={"positions": "reply"})
    overhang = policy.overhang(ids, sampling, codec.spec, options.rules)
    common = prompt, chat, len(head), ids, seed, sampling, specs, codec, options.rules
    return Task(*common, overhang=overhang, space_at=space_at, pattern=pattern)


def ends_in_space(prompt: object, codec: Codec) -> bool:
    """As a token of its own, that space would be followed by the second half of some word."""
    return isinstance(prompt, str) and prompt.endswith(" ") and codec.joins_spaces


def _check_keywords(sampling: Sampling, named: set[str], codec: Codec, chat: bool) -> None:
    """Refuse those that cannot act on this model or this prompt."""
    if sampling.ban and codec.tokenizer is None and "ban" in named:
        raise InputError("ban reads text, and this checkpoint has no tokenizer.")
    if not all(0 <= token < codec.spec.vocabulary for token in sampling.logit_bias or ()):
        raise InputError(f"logit_bias takes token ids from 0 to {codec.spec.vocabulary - 1}.")
    variables = (sampling.chat_template_kwargs or {}).items()
    if not chat and any(variable != NO_THINKING for variable in variables):
        raise InputError("chat_template_kwargs is for chats, and this prompt is plain text.")


def check_stops(sampling: Sampling, codec: Codec) -> None:
    if sampling.stop and codec.tokenizer is None:
        raise InputError("stop reads text, and this checkpoint has no tokenizer.")


def seed_for(options: Options, request: Request, index: int) -> int:
    if request.seed is not None:
        return whole_number("seed", request.seed, 0, MAX_SEED)
    return fresh_seed() if options.seed is None else row_seed(options.seed, index)


def steering_for(options: Options, request: Request | None = None) -> list[SteeringSpec]:
    """The request's steering, or the call's where the request has none."""
    steer = options.steer if request is None or request.steer is None else request.steer
    schedule = options.schedule if request is None or request.schedule is None else request.schedule
    if options.pack is not None:
        return resolve(options.pack, steer, schedule)
    if named_strengths(steer):
        raise InputError(options.no_pack)
    if isinstance(schedule, str):
        checked_weights(schedule)
    return []


def _encoded(options: Options, prompt: Any) -> Encoded:
    if isinstance(prompt, Mapping):
        prompt, *more = _tokenized(prompt)
        if more:
            raise InputError(f"A request has one prompt, not {len(more) + 1}.")
    prompt, chat, gaps = _as_list(prompt), options.sampling.chat, options.sampling.gaps
    if "chat" not in options.named:
        # Left out, it gives way to gaps, and messages ask for it.
        is_infill = gaps and isinstance(prompt, str) and options.codec.has_gaps(prompt)
        if options.ask_chat and isinstance(prompt, str) and not is_infill:
            raise InputError(options.ask_chat)
        chat = (chat and not is_infill) or _is_chat(prompt)
    return options.codec.encode(prompt, chat, gaps, options.sampling.chat_template_kwargs or {})


def _length(options: Options, request: Request, head: list[int], needed: int = 0) -> int:
    """The default grows by what a pattern needs."""
    limit, used = options.codec.spec.max_length, len(head) + len(options.codec.closing)
    if request.length is not None:
        length = whole_number("length", request.length, 0, MAX_LENGTH)
    elif "length" in options.named:
        length = options.sampling.length
    elif options.codec.spec.mask_id in head:
        length = 0  # a prompt with gaps asks only for them
    else:
        length = max(min(options.sampling.length + needed, limit - used), 1)
    if used + length > limit:
        raise InputError(
            f"A prompt of {used} tokens and length {length} pass the model's limit of "
            f"{limit} tokens."
        )
    return length


def as_requests(prompts: Any) -> list[Request]:
    prompts = _tokenized(prompts) if isinstance(prompts, Mapping) else _as_list(prompts)
    if isinstance(prompts, str | Request):
        prompts = [prompts]
    elif not isinstance(prompts, Sequence) or isinstance(prompts, bytes):
        raise InputError(f"Give a prompt or a list of prompts, not {prompts!r:.80}.")
    elif _is_chat(prompts) or (prompts and isinstance(prompts[0], Integral)):
        prompts = [prompts]
    return [p if isinstance(p, Request) else Request(p) for p in prompts]


def _as_list(value: Any) -> Any:
    """Tensors and arrays of ids count as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_chat(prompt: Any) -> bool:
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first, Mapping) and "input_ids" not in first


def _tokenized(encoding: Mapping[str, Any]) -> list[Any]:
    """The prompts in what a tokenizer returns, without their padding."""
    ids, mask = (_as_list(encoding.get(key)) for key in ("input_ids", "attention_mask"))
    if not isinstance(ids, list) or not ids:
        raise InputError(
            f"{encoding!r:.80} is not a tokenizer's output. A chat is a list of messages."
        )
    if not isinstance(ids[0], list):
        ids, mask = [ids], mask and [mask]
    try:
        masks = mask or [[1] * len(row) for row in ids]
        pairs = [zip(*each, strict=True) for each in zip(ids, masks, strict=True)]
        return [[token for token, is_real in row if is_real] for row in pairs]
    except (TypeError, ValueError):
        raise InputError("input_ids and attention_mask must be lists of one shape.") from None
