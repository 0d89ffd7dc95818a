"""A regex as an automaton over a vocabulary, in which tokens that act alike share a class."""

import json
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from dlmengine.errors import InputError
from dlmengine.limits import MAX_PATTERN_STATES, MAX_PATTERN_TRANSITIONS
from dlmengine.patterns import compiler
from dlmengine.patterns.syntax import for_rust

# States. The text begins in PLAIN, in SPACED if a space must come first, or in STRIPPED if the
# tokenizer would drop one there.
DEAD, ENDED, SPACED, STRIPPED, PLAIN = range(5)
NEVER, END = range(2)  # classes: the tokens that fit nowhere, and those that end a text
UNREACHABLE = 1 << 30
MOST_CELLS = 1 << 26  # of the tables that compiling goes through: about a second
TOO_LARGE = (
    "The regex or schema is too large to compile. Use fewer fields or choices, and smaller counts "
    "in {m,n}, maxLength and maxItems."
)


class Vocabulary(NamedTuple):
    """For each n, the tokens that have more than n bytes, and their byte number n."""

    size: int
    end_ids: Sequence[int]
    columns: list[tuple[np.ndarray, np.ndarray]]

    @classmethod
    def of(cls, tokens: Sequence[bytes], end_ids: Sequence[int]) -> "Vocabulary":
        """A token with no bytes is never written."""
        sizes, flat = np.array(list(map(len, tokens))), np.frombuffer(b"".join(tokens), np.uint8)
        starts, longer = (
            sizes.cumsum() - sizes,
            (np.flatnonzero(sizes > n) for n in range(sizes.max())),
        )
        return cls(
            len(tokens), end_ids, [(at, flat[starts[at] + n]) for n, at in enumerate(longer)]
        )


class Automaton(NamedTuple):
    classes: np.ndarray  # of each token
    sizes: np.ndarray  # of each class
    members: list[np.ndarray]  # each class's tokens
    edges: np.ndarray  # [3, E]: state, class and next state, in that order
    offsets: np.ndarray  # where each state's edges begin
    distance: np.ndarray  # the fewest tokens from each state to a full match
    is_over: np.ndarray  # for each state, whether only an end token can follow

    def edges_from(self, states: np.ndarray) -> np.ndarray:
        if len(states) == 1:
            return self.edges[:, self.offsets[states[0]] : self.offsets[states[0] + 1]]
        ends = self.offsets[states + 1]
        counts = ends - self.offsets[states]
        shifts = (ends - counts.cumsum()).repeat(counts)
        return self.edges.take(shifts + np.arange(len(shifts)), 1)

    def after(self, state: int, token: int) -> int:
        own = slice(self.offsets[state], self.offsets[state + 1])
        targets = self.edges[2, own][self.edges[1, own] == self.classes[token]]
        return int(targets[0]) if len(targets) else DEAD


def compiled(regex: str, vocabulary: Vocabulary) -> Automaton:
    steps, is_final = _over_bytes(regex)
    classes, targets = _token_classes(steps, vocabulary)
    classes[list(vocabulary.end_ids)], targets[END] = END, np.where(is_final, ENDED, DEAD)
    if np.count_nonzero(targets) > MAX_PATTERN_TRANSITIONS:
        raise InputError(TOO_LARGE)
    state, kind = np.nonzero(targets.T)
    edges = np.stack([state, kind, targets[kind, state]])

    distance, reached, count = np.full(len(is_final), UNREACHABLE), is_final, 0
    sources, goals = np.divmod(np.unique(edges[0] * len(distance) + edges[2]), len(distance))
    while reached.any():
        distance[reached], count = count, count + 1
        reached = np.bincount(sources[reached[goals]], minlength=len(distance)) > 0
        reached &= distance == UNREACHABLE
    edges = edges[:, distance[edges[2]] < UNREACHABLE]
    offsets = np.searchsorted(edges[0], np.arange(len(distance) + 1))
    is_over, sizes = is_final & (np.diff(offsets) == 1), np.bincount(classes)
    members = np.split(classes.argsort(kind="stable"), sizes.cumsum()[:-1])
    return Automaton(
        classes, sizes, members, np.ascontiguousarray(edges), offsets, distance, is_over
    )


def _over_bytes(regex: str) -> tuple[np.ndarray, np.ndarray]:
    """The next state by [byte, state], and which states are full matches."""
    if find_spec("outlines_core") is None:
        raise InputError('regex and schema need an extra. In the clone: pip install ".[patterns]"')
    command, given = [sys.executable, "-P", compiler.__file__], json.dumps(for_rust(regex))
    done = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    if done.returncode < 0:
        raise InputError(TOO_LARGE)
    if done.returncode:
        raise InputError(
            f"The regex {regex!r:.80} does not compile. Check its syntax, and use no look-around "
            f"or back-reference. ({done.stderr.strip().splitlines()[-1]:.100})"
        )
    found = json.loads(done.stdout)
    state, byte, target = np.array(found["edges"]).reshape(-1, 3).T
    names = dict.fromkeys([found["start"], *state.tolist()])
    if len(names) > MAX_PATTERN_STATES:
        raise InputError(TOO_LARGE)
    numbers = {name: number for number, name in enumerate(names, PLAIN)}
    steps = np.zeros((257, PLAIN + len(names)), np.int16)  # the last row is the end token's
    steps[byte, [numbers[s] for s in state.tolist()]] = [
        numbers.get(t, DEAD) for t in target.tolist()
    ]
    steps[:, STRIPPED], steps[-1, SPACED], steps[-1, ENDED] = (
        steps[:, PLAIN],
        steps[-1, PLAIN],
        ENDED,
    )
    steps[ord(" "), [SPACED, STRIPPED]] = PLAIN
    return steps[:-1], steps[-1] != DEAD


def _token_classes(steps: np.ndarray, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    """Each token's class, and the next state by [class, state].

    A string of bytes acts as a map from states to states. Few maps differ, so the tokens are read
    a byte at a time, all together, and each distinct map is extended once by each kind of byte.
    """
    kinds: dict[bytes, int] = {}
    kind_of = np.array([kinds.setdefault(row.tobytes(), byte) for byte, row in enumerate(steps)])
    states = np.arange(steps.shape[1], dtype=np.int16)
    maps = [0 * states, states]
    numbers, extended = {maps[0].tobytes(): 0}, dict[int, int]()
    map_of = np.zeros(vocabulary.size, np.int64)
    map_of[vocabulary.columns[0][0]] = 1
    for tokens, bytes_ in vocabulary.columns:
        pairs, inverse = np.unique(map_of[tokens] * 256 + kind_of[bytes_], return_inverse=True)
        new = [pair for pair in pairs.tolist() if pair not in extended]
        if (len(extended) + len(new)) * len(states) > MOST_CELLS:
            raise InputError(TOO_LARGE)
        for pair in new:
            longer = steps[pair % 256].take(maps[pair // 256])
            extended[pair] = numbers.setdefault(longer.tobytes(), len(maps))
            if extended[pair] == len(maps):
                maps.append(longer)
        map_of[tokens] = np.array([extended[pair] for pair in pairs.tolist()])[inverse]
    used = np.union1d([NEVER, END], map_of)  # no token has map 1, so END takes its place
    return np.searchsorted(used, map_of), np.stack([maps[number] for number in used])
