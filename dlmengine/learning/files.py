"""`learn`'s examples, from a file."""

import json
from typing import Any

from dlmengine.errors import InputError
from dlmengine.io.files import PathLike
from dlmengine.io.tables import folded, location, read_input
from dlmengine.limits import MAX_EXAMPLES

MOST_CLASSES = 32
REPLIES = ("reply", "response", "completion")
CHAT_COLUMNS = [("messages",), *(("prompt", reply) for reply in REPLIES)]


def read_examples(path: PathLike, encoding: str = "utf-8") -> dict[str | None, list[Any]]:
    """By the column `label`, or under None in a file that has none."""
    classes: dict[str | None, list[Any]] = {}
    spellings: dict[str, str] = {}
    for line, row in read_input(path, "text", encoding, ["label"], CHAT_COLUMNS):
        where = location(path, line)
        label = "" if row.get("label") is None else str(row["label"]).strip()
        key = spellings.setdefault(folded(label), label) or None
        if classes and (key is None) != (None in classes):
            raise InputError(f"{where}: some rows have a label and some have none.")
        classes.setdefault(key, []).append(_example(row, where))
        if len(classes) > MOST_CLASSES or len(classes[key]) > MAX_EXAMPLES:
            raise InputError(
                f"{where}: a file may have {MOST_CLASSES} labels and {MAX_EXAMPLES:,} lines of "
                "each at most. For a corpus, use `dlmengine fit`."
            )
    if not classes:
        raise InputError(f"{path} has no sentence. Give five to ten, a line each.")
    return classes


def _example(row: dict[str, Any], where: str) -> Any:
    if "text" in row:
        return row["text"]
    if "messages" not in row:
        return row["prompt"], next(row[name] for name in REPLIES if name in row)
    try:  # a table's cell holds them as JSON
        return json.loads(row["messages"]) if isinstance(row["messages"], str) else row["messages"]
    except ValueError:
        raise InputError(f"{where}: messages is not a JSON list of messages.") from None
