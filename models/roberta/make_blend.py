"""Make the pack `roberta-blend` from the shipped one. README.md has the method.

python models/roberta/make_blend.py CORPORA OUT.safetensors
"""

import argparse
import json
import random
import re
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer, RobertaForMaskedLM

from dlmengine import Pack
from dlmengine.steering.records import Attribute, Pole

MODEL = "FacebookAI/roberta-base"
FILES = {"sentiment": "sentiment", "topic": "topic", "style": "formality"}
POLES = {
    "sentiment": ("positive", "negative"),
    "topic": ("sports", "business"),
    "style": ("formal", "informal"),
}
# Strength 1 is this much of a pole's recommended features, trained vector and contrastive vector.
SHARES = {
    "positive": (0.3, 0.6, 0),
    "negative": (0.45, 1.1, 0),
    "sports": (0.7, 0.6, 0),
    "business": (0.45, 1.15, 0),
    "formal": (0.7, 1.8, 0),
    "informal": (0, 1.5, 2.5),
}
NAMES = [pole for pair in POLES.values() for pole in pair]
AVOIDED = "fuck|shit|damn|crap|piss|bitch|retard|suck|^ass"
LAYERS = range(4, 12)
STEPS, BATCH, POOL, LENGTH, LEARNING_RATE = 170, 16, 4, 20, 0.003
SATED, REPEAT = 12, 1.5
COMMON = 30  # ids below this are marks and words such as "the", which may recur
NATS = 0.3  # the KL at a masked token that each pole's tilt is scaled to
BLOCK = 4  # as the sampler writes: one block, and as many masks after it


def read(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def word_scores(folder, tokenizer):
    """[poles, vocabulary]: a word's log-odds of being in a pole's texts, against the others'."""
    words = [tokenizer.decode(i).strip().lower() for i in range(len(tokenizer))]
    places = {word: i for i, word in enumerate(words)}
    alike = torch.tensor([places[word] for word in words])  # one entry for "Bad" and " bad"
    is_word = torch.tensor(
        [t[0] == "Ġ" for t in tokenizer.convert_ids_to_tokens(range(len(words)))]
    )
    is_avoided = torch.tensor([bool(re.search(AVOIDED, word)) for word in words])
    scores = []
    for attribute, poles in POLES.items():
        rows = read(folder, FILES[attribute])
        encoded = tokenizer([" " + row["text"] for row in rows], add_special_tokens=False).input_ids
        for pole in poles:
            counts = torch.zeros(2, len(words))
            for row, ids in zip(rows, encoded, strict=True):
                counts[int(row["label"] != pole), alike[ids].unique()] += 1
            own, others = counts / counts.sum(1, keepdim=True)
            odds = ((own + 5e-5) / (others + 5e-5)).log()[alike]  # rare words count for little
            odds = odds.clamp(-2, 2)
            if attribute != "style":
                # Common words carry a corpus's style, and little of its label.
                odds = F.softshrink(odds, 0.3).clamp(-0.9, 0.9) * is_word
            scores.append(
                odds.clamp(min=0 if attribute == "topic" else -2).masked_fill(is_avoided, -2)
            )
    return torch.stack(scores)


class Drafts:
    """A batch of texts that the steered model is writing, so that it trains on its own faults."""

    def __init__(self, openings, tokenizer, rng):
        shown, self.mask = rng.randint(3, 6), tokenizer.mask_token_id
        texts = [rng.choice(rng.choice(openings))[:shown] for _ in range(BATCH)]
        self.start, self.end = 1 + shown, 1 + shown + LENGTH
        self.ids = torch.tensor([[0, *text, *[self.mask] * (LENGTH + BLOCK)] for text in texts])
        # Each text takes poles of one to three attributes, so that the vectors learn to add up.
        self.mix = torch.zeros(BATCH, len(NAMES))
        for row in self.mix:
            for attribute in rng.sample(range(len(POLES)), rng.choice([1, 2, 2, 3, 3])):
                row[2 * attribute + rng.randrange(2)] = rng.uniform(0.8, 1.2)

    def shown(self):
        """The ids as the sampler shows them, and the masks of the block being written."""
        ids = F.pad(self.ids[:, : self.start + 2 * BLOCK], (0, 1), value=2)
        wanted = ids == self.mask
        wanted[:, self.start + BLOCK :] = False
        return ids, wanted

    def reveal(self, wanted, steered):
        """The two most confident draws of each text."""
        top, tokens = steered.topk(50)
        drawn = torch.multinomial((top / 0.8).softmax(1), 1)
        best = top.gather(1, drawn).view(BATCH, -1).topk(2).indices
        places = wanted.nonzero()[:, 1].view(BATCH, -1).gather(1, best)
        self.ids.scatter_(1, places, tokens.gather(1, drawn).view(BATCH, -1).gather(1, best))
        self.start += BLOCK * (int(wanted[0].sum()) == 2)


def openings_of(folder, tokenizer, rng):
    """For each file, the first tokens of some of its sentences."""
    found = []
    for name in ("general", "sentiment", "formality"):
        texts = [row["text"] for row in rng.sample(read(folder, name), 500)]
        starts = [t[rng.choice([0, *(m.end() for m in re.finditer(r"\. ", t))]) :] for t in texts]
        encoded = tokenizer([text[:60] for text in starts], add_special_tokens=False).input_ids
        found.append([ids for ids in encoded if len(ids) > 6])
    return found


def predictions(model, ids, wanted, vectors=None):
    """Log-probabilities at the wanted places, plain and with `vectors` [B, layers, d] added."""
    blocks = model.roberta.encoder.layer
    x = model.roberta.embeddings(ids)
    for block in blocks[: LAYERS[0] + 1]:
        x = block(x)

    def finish(x, added):
        for i, n in enumerate(LAYERS):
            x = blocks[n](x) if i else x
            x = x if added is None else x + added[:, i, None].to(x.dtype)
        logits = model.lm_head(x[wanted]).float()
        logits[:, :4] = -1e4  # the special tokens are never drawn
        return logits.log_softmax(1)

    return finish(x, None), None if vectors is None else finish(x, vectors)


def scaled(scores, plain):
    """Each pole's scores, times the factor at which its tilt costs NATS."""
    plain, top = plain.topk(2000)
    plain, factors = plain.log_softmax(1), []
    for score in scores:
        low, high = 0.0, 16.0
        for _ in range(10):
            factor = (low + high) / 2
            tilted = (plain + factor * score[top]).log_softmax(1)
            is_short = (tilted.exp() * (tilted - plain)).sum(1).mean() < NATS
            low, high = (factor, high) if is_short else (low, factor)
        factors.append(factor)
    print("Factors:", dict(zip(NAMES, factors, strict=True)))
    return (scores * torch.tensor(factors)[:, None]).clamp(-5, 5)


def train(folder):
    rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(MODEL)
    model = RobertaForMaskedLM.from_pretrained(MODEL, dtype=torch.bfloat16).requires_grad_(False)
    torch.manual_seed(0)
    openings = openings_of(folder, tokenizer, rng)
    pool = [Drafts(openings, tokenizer, rng) for _ in range(POOL)]
    plain = torch.cat([predictions(model, *drafts.shown())[0] for drafts in pool])
    scores = scaled(word_scores(folder, tokenizer), plain)

    vectors = torch.zeros(len(NAMES), len(LAYERS), model.config.hidden_size, requires_grad=True)
    optimizer = torch.optim.Adam([vectors], LEARNING_RATE)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, STEPS)
    for step in range(STEPS):
        turn = rng.randrange(POOL)
        drafts = pool[turn]
        (ids, wanted), mix = drafts.shown(), drafts.mix
        plain, steered = predictions(model, ids, wanted, torch.einsum("bp,pld->bld", mix, vectors))
        drafts.reveal(wanted, steered.detach())
        if drafts.start == drafts.end:
            pool[turn] = Drafts(openings, tokenizer, rng)
        # A pole that the text already shows is worth less, and saying a word again is penalised.
        earned = scores[:, ids].sum(2).T.clamp(min=0)
        reward = (mix / (1 + earned / SATED)) @ scores
        again = torch.where(ids < COMMON, reward.gather(1, ids), -REPEAT * mix.sum(1, keepdim=True))
        reward.scatter_(1, ids, again)
        gain = (steered.exp() * reward[wanted.nonzero()[:, 0]]).sum(1).mean()
        cost = (steered.exp() * (steered - plain)).sum(1).mean()
        optimizer.zero_grad()
        (cost - gain).backward()
        torch.nn.utils.clip_grad_norm_(vectors, 1.0)
        optimizer.step()
        decay.step()
        if step % 10 == 9:
            print(f"Step {step + 1} of {STEPS}: gain {gain:.2f}, KL {cost:.2f}", flush=True)
    return vectors.detach()


def blend(trained):
    """Each pole is an attribute, since its vector is not the negative of its opposite's."""
    pack, attributes = Pack.load(Path(__file__).parent), {}
    for name, own in zip(NAMES, trained, strict=True):
        _, of_trained, of_contrastive = SHARES[name]
        attribute, side = pack.find(name)
        contrastive = pack.attributes[attribute].vectors["contrastive"]
        vectors = {
            n: of_trained * vector + (-1) ** side * of_contrastive * contrastive.get(n, 0)
            for n, vector in zip(LAYERS, own, strict=True)
        }
        pack = pack.merge(Pack.from_vectors({f"{name} vector": vectors}))
    for name in NAMES:
        attribute, side = pack.find(name)
        old, new = pack.attributes[attribute], pack.attributes[f"{name} vector"]
        strength = SHARES[name][0] * old.poles[side].calibration["uniform"].recommended
        delta = {n: d + (-1) ** side * strength * old.delta.get(n, 0) for n, d in new.delta.items()}
        judge = old.judge.model_copy(update={"labels": {name: old.judge.labels[name]}})
        attributes[name] = Attribute([Pole(name=name)], delta, {}, {}, judge, old.judge_head)
    return replace(pack, attributes=attributes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="the folder of the card's four files")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    blend(train(arguments.corpora)).save(arguments.out)
