"""Regexes in Python's and JavaScript's syntax, respelled for Rust's, which compiles them."""

import json
import re
from itertools import accumulate

from dlmengine.errors import InputError

# An escape, a class, the opening of a special group, or a single character.
ESCAPE = r"\\(?:[pPxu]\{[^}]*\}|[pP].|x\w\w|u\w{4}|U\w{8}|.)"
PIECE = re.compile(rf"{ESCAPE}|\[\^?\]?(?:\\.|[^\]\\])*\]|\{{\d*,?\d*\}}|\(\?P?<\w+>|.", re.DOTALL)
# In Unicode, \d would write Tamil digits, and each \w take hundreds of states.
CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
ASSERTIONS = {r"\b": r"(?-u:\b)", r"\B": r"(?-u:\B)", r"\A": "^", r"\Z": "$", r"\z": "$"}
UNESCAPED = r'[^"\\\x00-\x1f\x7f-\x9f]'  # the characters that stand for themselves in JSON
CONTROLS = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\f": "\f", r"\\": "\\", r"\"": '"'}


def literal(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def for_rust(regex: str) -> str:
    """Rust has no look-ahead, so the one that `_in_string` writes becomes an intersection."""
    _check_groups(regex)
    first, *rest = regex.split(f"(?={UNESCAPED})")
    spelled = list(map(_respelled, PIECE.findall(first)))
    for part in rest:
        members, *others = [*map(_respelled, PIECE.findall(part))] or [""]
        spelled += [f"[{members}&&{UNESCAPED}]", *others]
    return "".join(spelled)


def inside_json_string(regex: str) -> str:
    """For the JSON spellings of strings that `regex` finds a match in, without their quotes."""
    pieces = [ASSERTIONS.get(p, p) if p[1:] in ("A", "Z", "z") else p for p in PIECE.findall(regex)]
    _check_groups(regex)
    body = "".join(_in_string(piece) for piece in pieces if piece not in ("^", "$"))
    # With no anchor at all, its author most likely means the whole string.
    before = f"{UNESCAPED}*" if "$" in pieces and "^" not in pieces else ""
    after = f"{UNESCAPED}*" if "^" in pieces and "$" not in pieces else ""
    return f"{before}(?:{body}){after}"


def _check_groups(regex: str) -> None:
    """A stray ) would close the group that the regex is put in."""
    steps = (piece.startswith("(") - (piece == ")") for piece in PIECE.findall(regex))
    depths = list(accumulate(steps, initial=0))
    if min(depths) < 0 or depths[-1]:
        raise InputError(f"The parentheses of the regex {regex!r:.80} do not balance.")


def _in_string(piece: str) -> str:
    character = CONTROLS.get(piece, piece)
    if character in CONTROLS.values() or character < " ":
        return f"(?:{literal(json.dumps(character)[1:-1])})"
    if piece == ".":
        return UNESCAPED
    if len(piece) > 1 and piece[0] in "[\\" and piece not in ASSERTIONS:
        return f"(?:(?={UNESCAPED}){piece})"
    return piece


def _respelled(piece: str) -> str:
    if piece.startswith("[") and len(piece) > 1:
        # Rust gives a meaning to [, && and ~~ inside a class.
        inner = re.findall(f"{ESCAPE}|.", piece[1:-1], re.DOTALL)
        return "[" + "".join("\\" + p if p in "[&~" else _escape(p) for p in inner) + "]"
    if piece in ("{", "{}"):
        return literal(piece)
    return ASSERTIONS.get(piece) or _escape(piece.replace("{,", "{0,"))


def _escape(piece: str) -> str:
    return piece[1] if piece in (r"\<", r"\>") else CLASSES.get(piece, piece)
