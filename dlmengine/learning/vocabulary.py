"""Which of the model's tokens are like the words that a pole's examples share."""

import re
import unicodedata
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.learning.neutral import FUNCTION_WORDS
from dlmengine.runtime.protocol import EngineProtocol

TOKENS_AT_ONCE = 4_096
# With no cap, an example's own words would outweigh their neighbours, and be copied.
MOST_SIMILARITY = 0.5
# In standard deviations over the vocabulary: where a token starts to count, and counts in full.
LEAST_SCORE, FULL_SCORE = 1.5, 5.0
RARE, LEAST_ODDS = 5e-5, 0.3  # a rarer word, or smaller log-odds, is mostly chance
UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")  # Thai, Lao, Japanese and Chinese

Texts = Sequence[Sequence[int]]


class Vocabulary:
    def __init__(self, engine: EngineProtocol) -> None:
        self.model, tokenizer = engine.model, engine.codec.tokenizer
        size, device = self.model.spec.vocabulary, self.model.device
        # After another token, since some tokenizers drop the space that opens a text.
        first = engine.codec.plain_ids("a")[-1:]
        pairs = [[*first, token] for token in range(min(size, len(tokenizer)))]
        before, *texts = tokenizer.batch_decode([first, *pairs], clean_up_tokenization_spaces=False)
        words = [text.removeprefix(before) for text in texts]
        words += [""] * (size - len(words))
        # Raising digits, marks or the pieces of words would only garble the text.
        is_whole = [_is_letters(w.strip()) and (w[0] == " " or UNSPACED.match(w)) for w in words]
        self.is_word = torch.tensor(list(map(bool, is_whole)), device=device)
        words = [word.strip().casefold() for word in words]
        numbers = {word: number for number, word in enumerate(words)}
        # One number for "Bad" and " bad".
        self.word_of = torch.tensor([numbers[word] for word in words], device=device)
        self.is_content = torch.tensor(
            [_is_letters(word) and word not in FUNCTION_WORDS for word in words], device=device
        )
        self._ids = torch.arange(size, device=device)
        self._centre = self.model.embedding(self._ids[:: max(size // 1024, 1)]).float().mean(0)

    def words_in(self, tokens: Sequence[int]) -> Tensor:
        """[V]: the content words that these tokens spell, in any case."""
        is_used = torch.zeros_like(self.is_content)
        is_used[self.word_of[[token for token in tokens if token < len(is_used)]]] = True
        return is_used[self.word_of] & self.is_content

    def _similarity(self, texts: Texts) -> Tensor:
        """[V]: each token's cosine with the nearest word of a text, averaged over the texts.

        A word that only one text has counts for little, so what they share stands out.
        """
        rows = [self._ids[list(text)] for text in texts]
        rows = [row[self.is_content[row]] for row in rows]
        words, places = torch.cat(rows).unique(return_inverse=True)
        owned = [own for own in places.split([len(row) for row in rows]) if len(own)]
        directions, found = self._directions(words), []
        for ids in self._ids.split(TOKENS_AT_ONCE):
            cosines = (directions @ self._directions(ids).T).clamp_(0, MOST_SIMILARITY)
            found.append(sum((cosines[own].amax(0) for own in owned), cosines.sum(0) * 0))
        return torch.cat(found) / len(texts)

    def scores_by_counts(self, own: Texts, others: Texts) -> Tensor:
        """[V], from -1 to 1: each word's log-odds of being in a pole's texts."""
        shares = []
        for texts in (own, others):
            words = torch.cat([self.word_of[list(text)].unique() for text in texts])
            shares.append(words.bincount(minlength=len(self.word_of)) / len(words) + RARE)
        odds = F.softshrink((shares[0] / shares[1]).log(), LEAST_ODDS)[self.word_of]
        return odds.clamp(-1, 1) * self.is_word

    def scores_by_similarity(self, own: Texts, others: Texts) -> Tensor:
        """[V], from 0 to 1: how much nearer each word is to a pole's texts than to the others."""
        near = self._similarity(own)
        gap = (near - self._similarity(others)) * near.any()  # they may have no word at all
        deviations = (gap - gap.mean()) / gap.std().clamp(min=1e-9)
        return (
            ((deviations - LEAST_SCORE) / (FULL_SCORE - LEAST_SCORE)).clamp(0, 1)
            * self.is_content
            * self.is_word
        )

    def _directions(self, ids: Tensor) -> Tensor:
        return F.normalize(self.model.embedding(ids).float() - self._centre)


def _is_letters(word: str) -> bool:
    """Unlike `isalpha`, it counts vowel signs."""
    return bool(word) and all(unicodedata.category(each)[0] in "LM" for each in word)
