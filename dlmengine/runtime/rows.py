"""A row in flight."""

from collections.abc import Sequence

from dlmengine.errors import Error
from dlmengine.samplers import Offer, Policy
from dlmengine.steering.schedule import Dose


class Row:
    """Its canvas is its policy's. The scheduler alone advances it."""

    def __init__(self, policy: Policy, doses: Sequence[Dose] = ()) -> None:
        self.policy, self.doses = policy, doses
        self.lanes = policy.sampling.lanes
        self.size = self.lanes * len(policy.canvas)  # in tokens
        self.passes, self.is_done = 0, False
        self.error: Error | None = None
        self._moves = policy.moves()
        self.move = next(self._moves)  # the next one or, once it is done, the last

    def advance(self, offer: Offer) -> None:
        self.passes += 1
        try:
            self.move = self._moves.send(offer)
        except StopIteration:
            self.is_done = True
        except Exception:
            self.is_done = True  # a spent generator must not pass for a finished one later
            raise

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def fail(self, error: Error) -> None:
        self.error, self.is_done = error, True
