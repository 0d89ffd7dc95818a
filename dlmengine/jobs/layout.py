"""Which index each sample of each prompt has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Layout:
    """Each larger `-n` adds a round of indices after the others, so that no row's ever changes."""

    prompts: int
    counts: Sequence[int]  # every `-n` that the job has had, rising

    @property
    def total(self) -> int:
        return self.prompts * self.counts[-1]

    @property
    def rounds(self) -> list[range]:
        """The numbers of the samples that each round adds to a prompt."""
        return [range(*ends) for ends in pairwise((0, *self.counts))]

    def indices(self, place: int, samples: range) -> range:
        """Of one round's samples of the prompt at `place`."""
        first = self.prompts * samples.start + place * len(samples)
        return range(first, first + len(samples))

    def in_input_order(self) -> Iterator[int]:
        rounds = self.rounds
        for place in range(self.prompts):
            for samples in rounds:
                yield from self.indices(place, samples)
