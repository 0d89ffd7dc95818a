"""A regex for JSON texts that a schema accepts. It may leave out valid texts, and admits no other.

outlines-core has such a function too, but it passes over keywords such as `maximum` in silence.
"""

import json
import math
from collections.abc import Iterable
from decimal import Decimal
from itertools import combinations
from typing import Any

from pydantic import BaseModel, PydanticUserError

from dlmengine.errors import InputError
from dlmengine.limits import MAX_PATTERN_CHARACTERS
from dlmengine.patterns.syntax import UNESCAPED, inside_json_string, literal

COMMA, COLON = ", ?", ": ?"
CHARACTER = rf'(?:{UNESCAPED}|\\["\\nt])'
DIGITS = 15  # as many as survive a reader that holds numbers as doubles
INTEGER = f"-?(?:0|[1-9][0-9]{{0,{DIGITS - 1}}})"
NUMBER = rf"{INTEGER}(?:\.[0-9]{{1,{DIGITS}}})?"
DATE = (
    "(?:[12][0-9]{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)|(?:19|20)(?:0[48]|[2468][048]|[13579][26])-02-29|2000-02-29)"
)
CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
TIME = f"{CLOCK}:[0-5][0-9](?:Z|[+-]{CLOCK})"
HOST = r"(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,6}"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "uuid": "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}",
    "email": rf"[a-z0-9]+(?:[._+-][a-z0-9]+)*@{HOST}",
    "uri": f"https?://{HOST}(?:/[A-Za-z0-9._~-]+)*/?",
}
# The keywords that each type obeys.
KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
}
COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
ASSERTING = COMBINING.union({"type"}, *KEYWORDS.values())
# The standard's other assertions. Any keyword beyond these is only an annotation.
UNSUPPORTED = {"not", "if", "multipleOf", "uniqueItems", "contains", "unevaluatedItems"}
UNSUPPORTED |= {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
UNSUPPORTED |= {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
UNSUPPORTED |= {"$dynamicRef", "$recursiveRef"}
TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
TYPES |= {list: "array", dict: "object"}
FREE_DEPTH = 2  # of arrays and objects, in a value that may be anything
MOST_RECURSION = 3  # times that a $ref occurs within itself
MOST_VISITS = 10_000


def regex_of(schema: Any) -> str:
    """`schema` is a JSON Schema, as a mapping or as text, or a pydantic model."""
    try:
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema = schema.model_json_schema()
        root = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
    except (TypeError, ValueError, RecursionError, PydanticUserError) as failure:
        raise InputError(f"schema takes a JSON Schema or a pydantic model: {failure}.") from None
    try:
        regex = _Converter(root).value(root, ())
    except InputError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError):
        raise InputError(f"schema is not a valid JSON Schema: {root!r:.80}.") from None
    if regex is None:
        raise InputError("schema accepts no value that can be written.")
    return regex


class _Converter:
    """Each method returns None where no value fits. `refs` are those that it is inside of."""

    def __init__(self, root: Any) -> None:
        self.root, self.visits = root, 0

    def value(self, schema: Any, refs: tuple[str, ...], depth: int = FREE_DEPTH) -> str | None:
        if isinstance(schema, bool):
            return self.value({}, refs, depth) if schema else None
        if lacking := [key for key in UNSUPPORTED & schema.keys() if _asserts(key, schema[key])]:
            raise InputError(f"schema has {min(lacking)}, which cannot be enforced: take it out.")
        if COMBINING & schema.keys():
            regex = self.combined(schema, refs)
        else:
            regex = _either(self.typed(schema, kind, refs, depth) for kind in _types(schema, depth))
        self.visits += 1
        if self.visits > MOST_VISITS or len(regex or "") > MAX_PATTERN_CHARACTERS:
            raise InputError("schema is too large. Give it fewer fields, or less nesting.")
        return regex

    def combined(self, schema: dict[str, Any], refs: tuple[str, ...]) -> str | None:
        key = min(COMBINING & schema.keys())
        given, rest = schema[key], {k: v for k, v in schema.items() if k in ASSERTING - {key}}
        if key == "$ref":
            if refs.count(given) >= MOST_RECURSION:
                return None
            return self.value(_merged(self.resolved(schema), rest), (*refs, given))
        if key == "allOf":
            return self.value(_merged(rest, *given), refs)
        if key in ("enum", "const"):
            values = _listed(schema)
            if others := rest.keys() - {"type", "enum"}:
                raise InputError(f"schema has {min(others)} beside {key}: take it out.")
            kinds = set(_types(schema) if "type" in schema else TYPES.values())
            kinds |= {"integer"} if "number" in kinds else set()
            return _either(_spelled(value) for value in values if TYPES[type(value)] in kinds)
        if key == "oneOf" and not all(self.are_disjoint(*pair) for pair in self.pairs(given)):
            raise InputError("schema has a oneOf whose choices may overlap: use anyOf.")
        return _either(self.value(_merged(choice, rest), refs) for choice in given)

    def pairs(self, choices: list[Any]) -> Iterable[tuple[Any, Any]]:
        self.visits += len(choices) ** 2 // 100
        return combinations(choices, 2) if self.visits <= MOST_VISITS else ()

    def are_disjoint(self, a: Any, b: Any) -> bool:
        """By their types, their listed values, or those of a field that both require."""
        a, b = self.resolved(a), self.resolved(b)
        if _listed(a) and _listed(b):
            return not any(value in _listed(b) for value in _listed(a))
        if "type" not in a or "type" not in b:
            return False
        first, second = ({k.replace("integer", "number") for k in _types(s)} for s in (a, b))
        if first & second != {"object"}:
            return not first & second
        fields = [a.get("properties", {}), b.get("properties", {})]
        shared = set(a.get("required", ())).intersection(b.get("required", ()), *fields)
        return any(self.are_disjoint(fields[0][name], fields[1][name]) for name in shared)

    def resolved(self, schema: Any) -> Any:
        if "$ref" not in schema:
            return schema
        start, *path = schema["$ref"].split("/")
        if start != "#":
            raise InputError(f"schema refers to {schema['$ref']!r:.80}, which is not inside it.")
        found = self.root
        for part in path:
            name = part.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
        return found

    def typed(self, schema: Any, kind: str, refs: tuple[str, ...], depth: int) -> str | None:
        if kind == "object":
            return self.object(schema, refs, depth - 1)
        if kind == "array":
            return self.array(schema, refs, depth - 1)
        if kind in ("integer", "number"):
            return _number(schema, kind == "integer")
        return (
            _string(schema) if kind == "string" else {"boolean": "true|false", "null": kind}[kind]
        )

    def object(self, schema: Any, refs: tuple[str, ...], depth: int) -> str | None:
        """The fields come in the schema's order. Only one that names none gets others."""
        others, required = schema.get("additionalProperties", True), schema.get("required", [])
        if not isinstance(required, list):
            raise TypeError(required)
        fields = schema.get("properties", {})
        fields = fields | {name: others for name in required if name not in fields}
        if not fields:
            value = self.value(others, refs, depth)
            return rf"\{{{_repeated(value and f'{_string({})}{COLON}{value}', 0, None)}\}}"
        # `some` is for the fields so far when at least one of them is written.
        some, may_be_empty = None, True
        for name, field in fields.items():
            value = self.value(field, refs, max(depth, 0))
            if value is None and name in required:
                return None
            if value is not None:
                pair = f"{_spelled(name)}{COLON}{value}"
                later = some and f"{some}(?:{COMMA}{pair}){'' if name in required else '?'}"
                some = _either([later, pair if may_be_empty else None])
                may_be_empty &= name not in required
        return rf"\{{(?:{some or ''}){'?' * may_be_empty}\}}"

    def array(self, schema: Any, refs: tuple[str, ...], depth: int) -> str | None:
        least, most = _counts(schema, "minItems", "maxItems")
        first = [self.value(each, refs) for each in schema.get("prefixItems", [])[:most]]
        if None in first:
            return None
        if first and len(first) >= least and "items" not in schema:
            return rf"\[{COMMA.join(map(str, first))}\]"
        item = self.value(schema.get("items", True), refs, depth)
        least, most = max(least - len(first), 0), most and most - len(first)
        if (item is None and least) or (most is not None and most < least):
            return None
        if not first:
            return rf"\[{_repeated(item, least, most)}\]"
        more = f"(?:{COMMA}{item}){_times(least, most)}" if item else ""
        return rf"\[{COMMA.join(map(str, first))}{more}\]"


def _asserts(key: str, value: Any) -> bool:
    return (key, value) not in (("uniqueItems", False), ("minProperties", 0))


def _types(schema: Any, depth: int = FREE_DEPTH) -> list[str]:
    if "type" in schema:
        return [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    meant = [kind for kind, keywords in KEYWORDS.items() if keywords & schema.keys()]
    return meant or ["string", "number", "boolean", "null", *["array", "object"] * (depth > 0)]


def _listed(schema: Any) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    if not isinstance(values, list):
        raise TypeError(values)
    return values


def _merged(*schemas: Any) -> Any:
    """One that asks for all of them, if no keyword has two values."""
    if False in schemas:
        return False
    merged: dict[str, Any] = {}
    for schema in (schema for schema in schemas if schema is not True):
        for key, value in schema.items():
            if merged.setdefault(key, value) != value and key in ASSERTING:
                raise InputError(f"schema combines two values of {key}: give one.")
    # These limit only what the keyword beside them leaves over, so they do not merge.
    for rest, named in (("additionalProperties", "properties"), ("items", "prefixItems")):
        if any(s is not True and rest in s and s.get(named) != merged.get(named) for s in schemas):
            raise InputError(f"schema has {rest} apart from {named}: put them together.")
    return merged


def _counts(schema: Any, least: str, most: str) -> tuple[int, int | None]:
    if not all(int(schema[key]) == schema[key] >= 0 for key in (least, most) if key in schema):
        raise ValueError(schema)
    return int(schema.get(least, 0)), int(schema[most]) if most in schema else None


def _string(schema: Any) -> str | None:
    least, most = _counts(schema, "minLength", "maxLength")
    named = [key for key in ("pattern", "format") if key in schema]
    if not named:
        return None if most is not None and most < least else f'"{CHARACTER}{_times(least, most)}"'
    # pydantic bounds a URL's length so, far above what is written.
    is_url = schema.get("format") == "uri" and least <= 1 and (most is None or most > 2_000)
    if len(named) > 1 or ((least or most is not None) and not is_url):
        raise InputError("schema gives a string more than one of pattern, format and a length.")
    if "pattern" in schema:
        return f'"{inside_json_string(schema["pattern"])}"'
    if schema["format"] not in FORMATS:
        known = ", ".join(FORMATS)
        raise InputError(f"schema has the format {schema['format']!r:.80}. Choose from: {known}.")
    return f'"{FORMATS[schema["format"]]}"'


def _number(schema: Any, is_whole: bool) -> str | None:
    """Between bounds it has up to four decimals, or one more than they have."""
    bounds = {key: Decimal(repr(schema[key])) for key in KEYWORDS["number"] & schema.keys()}
    if not bounds:
        return INTEGER if is_whole else NUMBER
    places = max(4, *(1 - int(bound.as_tuple().exponent) for bound in bounds.values()))
    choices = []
    for decimals in range(1 if is_whole else min(places, DIGITS) + 1):
        high = 10**DIGITS - 1
        low = -high
        for key, bound in bounds.items():
            scaled, is_open = bound.scaleb(decimals), key.startswith("exclusive")
            if key.endswith("inimum"):
                low = max(low, math.floor(scaled) + 1 if is_open else math.ceil(scaled))
            else:
                high = min(high, math.ceil(scaled) - 1 if is_open else math.floor(scaled))
        for sign, first, last in (("", max(low, 0), high), ("-", max(-high, 1), -low)):
            for width in range(decimals + 1, DIGITS + 1):
                least = max(first, 10 ** (width - 1) if width > decimals + 1 else 0)
                if least <= (most := min(last, 10**width - 1)):
                    ends = (f"{end:0{width}}" for end in (least, most))
                    a, b = (f"{e[:-decimals]}.{e[-decimals:]}" if decimals else e for e in ends)
                    choices.append(sign + _between(a, b))
    return _either(choices)


def _between(low: str, high: str) -> str:
    """The numerals from `low` to `high`, which have one length and any point in one place."""
    if low == high:
        return literal(low)
    if low[0] == high[0]:
        return literal(low[0]) + _between(low[1:], high[1:])
    zeros, nines = ("".join(c if c == "." else digit for c in low[1:]) for digit in "09")
    first, last = int(low[0]) + (low[1:] != zeros), int(high[0]) - (high[1:] != nines)
    digits = r"\.".join(f"[0-9]{{{len(run)}}}" for run in zeros.split("."))
    choices = [f"[{first}-{last}]{digits}"] if first <= last else []
    choices += [low[0] + _between(low[1:], nines)] if low[1:] != zeros else []
    choices += [high[0] + _between(zeros, high[1:])] if high[1:] != nines else []
    return f"(?:{'|'.join(choices)})"


def _spelled(value: Any) -> str:
    return literal(json.dumps(value, ensure_ascii=False, allow_nan=False))


def _either(choices: Iterable[str | None]) -> str | None:
    possible = [choice for choice in choices if choice is not None]
    return f"(?:{'|'.join(possible)})" if possible else None


def _times(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def _repeated(item: str | None, least: int, most: int | None) -> str:
    """With commas between."""
    if item is None or most == 0:
        return ""
    more = _times(max(least - 1, 0), most and most - 1)
    return f"(?:{item}(?:{COMMA}{item}){more}){'' if least else '?'}"
