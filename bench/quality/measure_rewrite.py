"""Rewrite texts toward the other sentiment, and measure what turns and what is kept.

Both corpora are JSON Lines. `sentences` needs sacrebleu, and rows with split, text, toward,
references and systems ({name: output}), as made from Yelp's public test for style transfer.
`reviews` needs rows with text and label, which is positive or negative.
"""

import argparse
import json
import time
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean, geometric_mean, median

from dlmengine import Engine, Request
from dlmengine.cli.output import print_table
from dlmengine.judges.models import Perplexity
from dlmengine.judges.poles import ZERO_SHOT, named_judge
from dlmengine.rewriting.words import SENTENCE_END

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OTHER = {"positive": "negative", "negative": "positive"}


def rewritten(engine, rows):
    start = time.process_time()
    samples = engine.rewrite([Request(row["text"], row["toward"]) for row in rows], seed=0)
    print(f"{(time.process_time() - start) / len(rows):.2f} s of CPU time a text")
    for sample in samples:
        print(f"{sample.prompt}\n    {sample.text}{'' if sample.turned else ' (not turned)'}")
    return samples


def turned(engine, judge, rows, texts):
    confidence = named_judge("positive", judge, engine.device)(texts)["positive"]
    pairs = zip(rows, confidence, strict=True)
    return [(score > 0.5) == (row["toward"] == "positive") for row, score in pairs]


def toward(pole, rows, values):
    return [value for row, value in zip(rows, values, strict=True) if row["toward"] == pole]


def kept(sample):
    old, new = sample.prompt.split(), sample.text.split()
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) / len(old)


def sentences(engine, rows, count):
    from sacrebleu import corpus_bleu

    rows = [row for row in rows if row["split"] == "test"]
    count = min(count or len(rows), len(rows))
    rows = [rows[i * len(rows) // count] for i in range(count)]
    outputs = {"unchanged": [row["text"] for row in rows]}
    outputs["rewrite"] = [sample.text for sample in rewritten(engine, rows)]
    outputs |= {name: [row["systems"][name] for row in rows] for name in rows[0]["systems"]}
    references = list(zip(*(row["references"] for row in rows), strict=True))
    perplexity, table = Perplexity(engine.device), []
    before = perplexity(outputs["unchanged"])
    for name, texts in outputs.items():
        is_turned, after = turned(engine, SST2, rows, texts), perplexity(texts)
        bleu, share = corpus_bleu(texts, references, lowercase=True).score, 100 * fmean(is_turned)
        line = [name, f"{geometric_mean([share, bleu]):.1f}", f"{bleu:.1f}", f"{share:.0f}%"]
        for pole in OTHER:
            ratio = median(toward(pole, rows, after)) / median(toward(pole, rows, before))
            line += [f"{fmean(toward(pole, rows, is_turned)):.0%}", f"{ratio:.2f}×"]
        table.append(line)
    by_pole = [title for pole in OTHER for title in (f"to {pole}", "perplexity")]
    print_table([f"{count} sentences", "mean", "BLEU", "turned", *by_pole], table)


def reviews(engine, rows, count):
    rows = [row for row in rows if 3 <= len(SENTENCE_END.findall(row["text"] + " ")) <= 6]
    rows = [row | {"toward": OTHER[row["label"]]} for row in rows]
    rows = [row for pole in OTHER for row in toward(pole, rows, rows)[: (count or 50) // 2]]
    samples, table = rewritten(engine, rows), []
    texts = [sample.text for sample in samples]
    columns = {
        "turned, SST-2": turned(engine, SST2, rows, texts),
        "turned, zero-shot": turned(engine, f"{ZERO_SHOT}:This review is positive.", rows, texts),
        "says turned": [sample.turned for sample in samples],
        "words kept": list(map(kept, samples)),
    }
    for pole in OTHER:
        table.append([pole, *(f"{fmean(toward(pole, rows, c)):.0%}" for c in columns.values())])
    table.append([f"all {len(rows)}", *(f"{fmean(column):.0%}" for column in columns.values())])
    print_table(["toward", *columns], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["sentences", "reviews"])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--count", type=int, help="Default: all sentences, or 50 reviews.")
    parser.add_argument("--pack")
    parser.add_argument("--weights")
    given = parser.parse_args()
    corpus = [json.loads(line) for line in given.corpus.read_bytes().splitlines()]
    measure = sentences if given.kind == "sentences" else reviews
    measure(Engine.load(pack=given.pack, weights=given.weights), corpus, given.count)
