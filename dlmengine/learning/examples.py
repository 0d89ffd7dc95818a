"""What people give `learn`: sentences, chats, pairs, or any of those by label."""

import os
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from dlmengine.errors import InputError
from dlmengine.limits import MAX_EXAMPLES
from dlmengine.tasks.text import Codec, checked_messages

Chat = tuple[tuple[str, str], ...]  # each message's role and content; the last is the reply
Item = str | Chat


def check_name(pole: object) -> None:
    if not isinstance(pole, str) or not pole or pole != pole.strip() or not pole.isprintable():
        raise InputError(f"A pole's name is text, with no space at either end, not {pole!r:.80}.")
    if set(pole) & set(",;="):
        raise InputError(f"--steer could not name {pole!r:.80}: leave out commas, ; and =.")


def contrasted(pole: Any, examples: Any, against: Any) -> dict[str, tuple[list[Item], list[Item]]]:
    """Each pole's examples, and those that lack it: `against`, and the other classes' own."""
    if isinstance(pole, Mapping) and examples is None:
        pole, examples = None, pole
    if isinstance(examples, Mapping):
        for label in examples:
            check_name(label)
        classes = {label: items(f"examples[{label!r}]", own) for label, own in examples.items()}
        if not classes or pole not in (None, *classes):
            raise InputError(
                f"The examples are labelled {', '.join(classes) or 'with nothing'}. Name one "
                f"label as the pole, or none to learn them all, not {pole!r:.80}."
            )
    else:
        check_name(pole)
        classes = {pole: items("examples", examples)}
    lacking = [] if against is None else items("against", against)
    found = {}
    for name in classes if pole is None else [pole]:
        others = lacking + [item for label, own in classes.items() if label != name for item in own]
        if set(classes[name]) == set(others):
            raise InputError("examples and against are the same sentences, so nothing parts them.")
        found[name] = classes[name], others
    return found


def items(name: str, given: Any) -> list[Item]:
    """The different examples that are not blank. One string is a sentence a line, as a file is."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.isfile(given)):
        raise InputError(f"{name} takes the sentences, not their file: give open({str(given)!r}).")
    given = given.splitlines() if isinstance(given, str) else given
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping):
        raise InputError(f"{name} must be a list of sentences or of chats, not {given!r:.80}.")
    listed = list(islice(given, MAX_EXAMPLES + 1))
    if len(listed) > MAX_EXAMPLES:
        raise InputError(
            f"{name} may have {MAX_EXAMPLES:,} lines at most. For a corpus, use `dlmengine fit`."
        )
    if listed and all(isinstance(each, Mapping) and "role" in each for each in listed):
        listed = [listed]  # one chat
    kept = list(dict.fromkeys(filter(None, (item(name, each) for each in listed))))
    if not kept:
        raise InputError(f"{name} has no sentence. Give five to ten, a line each.")
    if len({isinstance(each, str) for each in kept}) > 1:
        raise InputError(f"{name} mixes sentences and chats. Give one kind.")
    return kept


def item(name: str, given: Any) -> Item:
    if isinstance(given, str):
        return given.strip()
    parts = list(given) if isinstance(given, list | tuple) else []
    if len(parts) == 2 and all(isinstance(part, str) for part in parts):
        parts = [{"role": "user", "content": parts[0]}, {"role": "assistant", "content": parts[1]}]
    if not parts or not all(isinstance(part, Mapping) for part in parts):
        raise InputError(
            f"{name} must be a list of sentences, chats or (prompt, reply) pairs, and has "
            f"{given!r:.80}."
        )
    chat = tuple((message["role"], message["content"]) for message in checked_messages(parts))
    if len(chat) < 2 or chat[-1][0] != "assistant" or not chat[-1][1].strip():
        raise InputError(f"A chat in {name} must end with the assistant's reply: {given!r:.80}.")
    return chat


def text_of(example: Item) -> str:
    """The part that is learned."""
    return example if isinstance(example, str) else example[-1][1]


def rendered_ids(codec: Codec, text: str) -> list[int] | None:
    """The ids of a text that is in a chat template already, whose special tokens must count."""
    if codec.has_gaps(text) or codec.ids(text) == codec.plain_ids(text):
        return None
    ids = codec.encode(text, chat=False).ids
    return ids if len(ids) > 1 else None
