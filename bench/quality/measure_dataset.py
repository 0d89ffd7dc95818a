"""Whether the rows of examples/dataset.py make a better classifier than its examples alone.

python bench/quality/measure_dataset.py news.jsonl TEST.jsonl [-n 1000]

TEST has real texts of AG News, labelled world, sports, business or scitech.
"""

import argparse
from itertools import islice
from pathlib import Path

import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from dlmengine.cli.output import print_table
from dlmengine.io.tables import read_rows
from dlmengine.judges.models import EMBEDDER, Embedder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("made", type=Path)
parser.add_argument("test", type=Path)
parser.add_argument("-n", type=int, default=1000, help="texts of the test")
arguments = parser.parse_args()


def labelled(path):
    rows = islice(read_rows(path, ["text", "label"]), arguments.n)
    return [(row["text"], row["label"].replace("scitech", "technology")) for _, row in rows]


examples = labelled(Path(__file__).parents[2] / "examples" / "news.csv")
test, answers = zip(*labelled(arguments.test), strict=True)
embed = Embedder(EMBEDDER, torch.device("cpu"))
embedded, table = embed(test), []
for name, rows in (
    ("examples", examples),
    ("with the made rows", examples + labelled(arguments.made)),
):
    texts, labels = zip(*rows, strict=True)
    words = TfidfVectorizer(stop_words="english").fit(texts)
    features = (words.transform(texts), words.transform(test)), (embed(texts), embedded)
    models = (
        (LogisticRegression(C=30, class_weight="balanced").fit(x, labels), y) for x, y in features
    )
    table.append([name, len(rows), *(f"{model.score(y, answers):.1%}" for model, y in models)])
print_table(["trained on", "rows", "accuracy, TF-IDF", "accuracy, MiniLM embeddings"], table)
