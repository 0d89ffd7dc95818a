"""A text as clauses, the words in them that may change, and edits to those."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypedDict

LETTERS = r"[^\W\d_]+"
SPELLING = rf"{LETTERS}(?:['’-]{LETTERS})*"
EMOJI = "\u2600-\u27bf\ufe0f\u200d\U0001f000-\U0001faff"
# It stands alone but for punctuation, so numbers, addresses and identifiers are never touched.
WORD = re.compile(
    rf"""(?<![^\s—])["'“‘«(*_{EMOJI}]*({SPELLING})[.,;:!?…"'”’»)*_{EMOJI}]*(?![^\s—])"""
)
# Markdown's fenced and inline code.
CODE = re.compile(r"(?ms:^[ \t]*(```|~~~)[^`\n]*$.*?(?:^[ \t]*\1|\Z))|`[^`\n]+`")
SENTENCE_END = re.compile(
    r"(?<!\bMr)(?<!\bMs)(?<!\bDr)(?<!\bSt)(?<!\bMrs)(?<!\b[A-Z])[.!?…][\"'”’»)*_]{0,4}\s"
    r"|\n(?![a-z])"  # a wrapped line goes on
)

FEWEST_WORDS, MOST_WORDS = 4, 24  # of a clause that is cut out of a sentence


def _listed(words: str) -> frozenset[str]:
    return frozenset(words.split())


NEGATIONS = _listed("not no never nothing nobody none cannot hardly barely without")
DROPPABLE = _listed("not no never hardly barely don't")
NEGATORS = _listed("not no never")  # that an edit may bring in
ARTICLES = _listed("a an the any")
AUXILIARIES = _listed("am is are was were will would can could do does did it's that's")
IRREGULAR = {"won't": "will", "can't": "can", "cannot": "can", "ain't": "", "shan't": "shall"}
# These may go with the word beside them.
MODIFIERS = _listed("a an the any very really quite pretty so too even ever much more most always")
NOT_ADVERBS = _listed(
    "family friendly unfriendly lovely ugly silly smelly oily costly lively lonely reply supply"
)
PRONOUNS = _listed("i you he she it we they me him her us them my your his its our their i'm i've")
NUMBERS = _listed(
    """zero one two three four five six seven eight nine ten eleven twelve fifteen twenty thirty
    forty fifty sixty seventy eighty ninety hundred thousand million dozen half twice"""
)
FUNCTION_WORDS = _listed(
    """this that these those some all and or but as if than then of to in on at by for with from
    about up out off is are was were be been being am do does did have has had will would can could
    just also still there here what which who when how it's that's because after before again
    while though although since until into over through during why where now you'll you're they're
    we're i'd i'll there's something anything everything another other each every both such"""
).union(MODIFIERS, PRONOUNS)


class Edit(TypedDict):
    start: int  # in the original's characters
    end: int
    old: str
    new: str


class Word(NamedTuple):
    text: str
    start: int
    end: int

    @property
    def folded(self) -> str:
        return self.text.casefold().replace("’", "'")

    @property
    def is_negation(self) -> bool:
        return has_negation([self.folded])

    @property
    def is_modifier(self) -> bool:
        return is_modifier(self.folded)

    @property
    def is_adverb(self) -> bool:
        return self.is_modifier and self.folded not in ARTICLES

    @property
    def affirmed(self) -> str:
        """The verb in a negative contraction, if this is one."""
        verb = self.folded.removesuffix("n't")
        return IRREGULAR.get(self.folded, verb if verb != self.folded else "")


class Clause(NamedTuple):
    start: int
    end: int
    words: list[Word]  # those that may change
    opens_sentence: bool


def split(text: str) -> list[str]:
    return re.findall(SPELLING, text.casefold().replace("’", "'"))


def has_negation(words: Iterable[str]) -> bool:
    return any(word in NEGATIONS or word.endswith("n't") for word in words)


def is_modifier(word: str) -> bool:
    return word in MODIFIERS or (word.endswith("ly") and word not in NOT_ADVERBS)


def is_content(word: str) -> bool:
    return word not in FUNCTION_WORDS and not has_negation([word])


def clauses(text: str) -> list[Clause]:
    """They cover the whole text, in order. No word of Markdown code may change."""
    found, done = [], 0
    prose = CODE.sub(lambda code: "\0" * len(code[0]), text)
    ends = {end.end() for end in SENTENCE_END.finditer(prose)} | {len(text)}
    for end in sorted(ends):
        first = re.compile(r"\w").search(prose, done, end)
        for a, b in pairwise([done, *_cuts(prose, done, end), end]):
            words = [Word(m[1], a + m.start(1), a + m.end(1)) for m in WORD.finditer(prose[a:b])]
            opening = first.start() if first else None
            words = [word for word in words if _may_change(word, opening)]
            found.append(Clause(a, b, words, a == done))
        done = end
    return found


def _cuts(text: str, start: int, end: int) -> Iterator[int]:
    """Within a sentence: at punctuation if both parts are long enough, and in any long run."""
    words, count = list(re.compile(r"\S+").finditer(text, start, end)), 0
    for place, word in enumerate(words[:-FEWEST_WORDS]):
        count += 1
        is_break = word[0][-1] in ",;:—" or words[place + 1][0] == "but"
        if count >= (FEWEST_WORDS if is_break else MOST_WORDS):
            yield words[place + 1].start()
            count = 0


def _may_change(word: Word, opening: int | None) -> bool:
    is_name = word.start != opening and not word.text.islower() and not word.text.isupper()
    return not is_name and (PRONOUNS | NUMBERS).isdisjoint(word.folded.split("-"))


def replacing(text: str, words: Sequence[Word], new: str) -> Edit:
    """Put `new` in place of a run of words, in their case."""
    start, end, first = words[0].start, words[-1].end, words[0].text
    new = new.lower()
    if text[start:end].isupper() and end - start > 1:
        new = new.upper()
    elif first[0].isupper():
        new = new[0].upper() + new[1:]
    return Edit(start=start, end=end, old=text[start:end], new=new)


def deleting(text: str, word: Word) -> Edit | None:
    """With one of their spaces. None if that would strand punctuation or lose a capital."""
    _, start, end = word
    if word.text[0].isupper() and not word.text.isupper():
        return None
    if text[end : end + 1] == " ":
        end += 1
    elif re.fullmatch(r"\w [.,;:!?]?", text[max(start - 2, 0) : start] + text[end : end + 1]):
        start -= 1
    else:
        return None
    return Edit(start=start, end=end, old=text[start:end], new="")


def pieces(
    original: str, edits: Iterable[Edit], start: int = 0, end: int | None = None
) -> list[tuple[str, str, str]]:
    """The text that stays before each edit, its old words and its new. The last has no edit."""
    found = []
    for edit in sorted(edits, key=lambda edit: edit["start"]):
        found.append((original[start : edit["start"]], edit["old"], edit["new"]))
        start = edit["end"]
    return [*found, (original[start:end], "", "")]


def edited(original: str, edits: Iterable[Edit], start: int = 0, end: int | None = None) -> str:
    return "".join(kept + new for kept, _, new in pieces(original, edits, start, end))
