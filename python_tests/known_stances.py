"""A random model has no opinions, so the tests of `rewrite` give it some."""

from unittest.mock import patch

from dlmengine.rewriting.reader import Reader
from dlmengine.rewriting.words import has_negation, split

FAR = {"bad", "slow", "rude"}


def stance(text):
    """A tiny model's fillings have one or two letters, and those stand for the pole."""
    words = split(text)
    near = sum(len(word) <= 2 and word not in ("a", "i", "it", "is", "on", "at") for word in words)
    total = 0.6 * (near + words.count("good") - sum(word in FAR for word in words))
    return -total if has_negation(words) else total


def known_stances():
    """All of a rewrite's passes still run. Its fillings and likelihoods are the model's own."""
    stances, likelihoods = Reader.stances, Reader.likelihoods

    def scripted(self, texts):
        yield from stances(self, texts)
        return list(map(stance, texts))

    def flattened(self, passage, texts):  # or a random model would only count the tokens
        return [value / 100 for value in (yield from likelihoods(self, passage, texts))]

    return patch.multiple(Reader, stances=scripted, word_stances=scripted, likelihoods=flattened)
