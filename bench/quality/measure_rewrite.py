"""Rewrite opinions toward the side that the judge says they are not on, and count those turned.

python bench/quality/measure_rewrite.py [FILE]; the file is a table with a column named text.
"""

import argparse
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean, median

from dlmengine import Engine, Request
from dlmengine.cli.output import print_table
from dlmengine.io import tables
from dlmengine.judges.models import Scorer
from dlmengine.rewriting.rewrite import TEMPERATURE, Rewriter, RewriteRow, pieces, rewrite_options

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).parent / "opinions.tsv")
texts = [row["text"] for _, row in tables.read_rows(parser.parse_args().file, ["text"])]

engine = Engine.load()
panel = Scorer({"sentiment": engine.pack.attributes["sentiment"]}, engine.device)


def with_gaps(row):
    """Its text with a mask at each gap, whether or not the rewrite put the word back."""
    gaps = sorted(row.policy.gaps, key=lambda word: word.start)
    edits = [{"start": w.start, "end": w.start + len(w.text), "old": "", "new": ""} for w in gaps]
    return "[MASK]".join(kept for kept, _, _ in pieces(row.task.prompt, edits))


def kept(original, text):
    """A fill that joins two words into one shifts the rest, so places are not compared."""
    matcher = SequenceMatcher(None, original.split(), text.split(), autojunk=False)
    return sum(block.size for block in matcher.get_matching_blocks()) / len(original.split())


table, confidence = [], panel.confidence(texts)
for pole in ("positive", "negative"):
    originals = [text for text, score in zip(texts, confidence[pole], strict=True) if score < 0.5]
    options, rewriter = rewrite_options(engine, pole, seed=0), Rewriter(engine)
    tasks = [rewriter.task(options, Request(text), i) for i, text in enumerate(originals)]
    rows = list(map(RewriteRow, tasks))
    list(engine.runner.run(options.pack, rows, engine.runner.limits_for(tasks)))
    masked = [with_gaps(row) for row in rows]
    unsteered = [
        engine.generate(text, temperature=TEMPERATURE, seed=i)[0].text if "[MASK]" in text else text
        for i, text in enumerate(masked)
    ]
    rewritten = [row.sample().text for row in rows]
    for name, results in (("rewrite", rewritten), ("unsteered fill", unsteered)):
        turned = sum(score > 0.5 for score in panel.confidence(results)[pole])
        share = fmean(map(kept, originals, results))
        ratio = median(panel.perplexity(results)) / median(panel.perplexity(originals))
        table.append([pole, name, f"{turned} of {len(rows)}", f"{share:.0%}", f"{ratio:.2f}×"])
    for before, after in zip(originals, rewritten, strict=True):
        print(f"{before}\n    {after}")
print_table(["toward", "method", "turned", "words kept", "perplexity"], table)
