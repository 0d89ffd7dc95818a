"""Drawing under an automaton, by forward-backward over the positions of a pass.

The model gives each position a distribution of its own. Their product is conditioned on the text
being able to match within its length, and one path is drawn from that. So any of the path's tokens
may be revealed, alone or together.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dlmengine.patterns.automaton import Automaton
from dlmengine.samplers.random import Purpose
from dlmengine.samplers.tokens import LEAST_TEMPERATURE, Draws, draw_among

# Floors, so that a path that is possible never rounds to impossible.
LEAST_WEIGHT, LEAST_MESSAGE = 1e-100, 1e-100


class Step(NamedTuple):
    """The edges that one position can take, in the order of their states and then classes."""

    position: int
    states: np.ndarray
    classes: np.ndarray
    targets: np.ndarray


class Candidates:
    """The tokens of the classes that one position can take, a class after another.

    Most positions of a form have few, so nothing here reads the rest of the vocabulary.
    """

    def __init__(self, automaton: Automaton, step: Step, logits: np.ndarray, heat: float) -> None:
        self.classes, self.heat = np.bincount(step.classes).nonzero()[0], heat
        self.sizes, members = automaton.sizes[self.classes], automaton.members
        self.ids = np.concatenate([members[each] for each in self.classes.tolist()])
        self.logits = logits.take(self.ids)

    def log_masses(self) -> np.ndarray:
        """Each class is summed under its own peak, so that none underflows in float32."""
        starts = self.sizes.cumsum() - self.sizes
        peaks = np.maximum.reduceat(self.logits, starts)
        sums = np.add.reduceat(_tempered(self.logits, peaks.repeat(self.sizes), self.heat), starts)
        return peaks.astype(float) / self.heat + np.log(sums)

    def tilted(self, factors: np.ndarray) -> np.ndarray:
        """The logits, with each token's probability times its class's factor."""
        own = factors[self.classes] / factors.max()
        if own.min() == 1:
            return self.logits
        shifts = np.log(own, out=np.full(len(own), -np.inf), where=own > 0) * self.heat
        return self.logits + shifts.astype(np.float32).repeat(self.sizes)


class Constraint:
    """One row's. The canvas from `start` to `end` must lead from `state` to a full match."""

    def __init__(
        self, automaton: Automaton, state: int, start: int, end: int, mask_id: int
    ) -> None:
        self.automaton, self.end, self.mask_id = automaton, end, mask_id
        self._known = start, state  # a position before which all is final, and its state

    def condition(
        self, canvas: np.ndarray, at: np.ndarray, logits: Tensor, draws: Draws, top_k_first: bool
    ) -> None:
        """Draw a path into `draws`, and turn `logits` [N, V] into those of its marginals.

        Top-k and top-p act on each token given those before it, so they always leave one.
        """
        rows = {position: row for row, position in enumerate(at.tolist()) if position < self.end}
        if not rows:
            return
        self._known = self._settled(canvas)
        heat = max(float(draws.table["temperature"][0]) or 1.0, LEAST_TEMPERATURE)
        values = logits.numpy()
        steps, candidates, weights = self._steps(canvas, max(rows)), {}, {}
        for step in steps:
            if (row := rows.get(step.position)) is not None:
                own = candidates[row] = Candidates(self.automaton, step, values[row], heat)
                if len(rows) > 1:  # a lone position has no other to agree with
                    weights[step.position] = self._weights(step, own, values[row])
        backward, state = self._backward(steps, weights), self._known[1]
        forward, chances = (
            self._forward(steps, backward, weights),
            draws.uniform(Purpose.TOKEN).tolist(),
        )
        for step, (_, onward), factors in zip(steps, backward, forward, strict=True):
            token = canvas[step.position]
            if (row := rows.get(step.position)) is not None:
                own, is_here = candidates[row], step.states == state
                marginal = given = own.tilted(factors)
                if not is_here.all():  # the path so far has ruled some edges out
                    allowed = np.bincount(step.classes, onward * is_here, len(factors))
                    given = own.tilted(allowed)
                token = draw_among(own.ids, given, draws.table[row], chances[row], top_k_first)
                draws.table["token"][row], values[row] = token, -np.inf
                values[row][own.ids] = marginal
            state = self.automaton.after(state, token)

    def factors(self, canvas: np.ndarray, position: int) -> np.ndarray:
        """For each class, 1 if the text can still match with it at `position`."""
        canvas = canvas.copy()
        canvas[position] = self.mask_id
        steps = self._steps(canvas, position)
        factors = np.zeros(len(self.automaton.sizes))
        factors[steps[position - steps[0].position].classes] = 1
        return factors

    def _settled(self, canvas: np.ndarray) -> tuple[int, int]:
        """The first mask's position, and the state there."""
        position, state = self._known
        while canvas[position] != self.mask_id:
            position, state = position + 1, self.automaton.after(state, canvas[position])
        return position, state

    def _steps(self, canvas: np.ndarray, last: int) -> list[Step]:
        """The edges that lie on some match, from the first mask to `last`, or to the last revealed
        token if that is later."""
        automaton, (first, state) = self.automaton, self._settled(canvas)
        last = max([last, *(canvas[: self.end] != self.mask_id).nonzero()[0][-1:].tolist()])
        reachable, states = [], np.array([state])
        for position, token in enumerate(canvas[first : last + 1].tolist(), first):
            edges = automaton.edges_from(states)
            is_kept = automaton.distance[edges[2]] < self.end - position
            if token != self.mask_id:
                is_kept &= edges[1] == automaton.classes[token]
            reachable.append(edges := edges.compress(is_kept, 1))
            states = np.bincount(edges[2]).nonzero()[0]

        steps = [Step(last, *reachable.pop())]
        for edges in reversed(reachable):
            goes_on = np.zeros(len(automaton.distance), bool)
            goes_on[steps[-1].states] = True
            steps.append(Step(steps[-1].position - 1, *edges.compress(goes_on[edges[2]], 1)))
        return steps[::-1]

    def _weights(self, step: Step, candidates: Candidates, logits: np.ndarray) -> np.ndarray:
        """Each class's probability. A factor that all edges share would cancel, so the whole
        vocabulary is summed only where some edge is free."""
        weights = np.ones(len(self.automaton.sizes))
        is_free = self.automaton.is_over[step.states]
        if len(is_free) > 1 and not is_free.all():
            log_masses, heat = candidates.log_masses(), candidates.heat
            total = log_masses.max()
            if is_free.any():
                peak = logits.max()
                total = float(peak) / heat + np.log(_tempered(logits, peak, heat).sum())
            weights[candidates.classes] = np.maximum(np.exp(log_masses - total), LEAST_WEIGHT)
        return weights

    def _backward(
        self, steps: list[Step], weights: Mapping[int, np.ndarray]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each step's edges: their own weights, and those of all the ways on from them."""
        found, message = [], np.ones(len(self.automaton.distance))
        for step in reversed(steps):
            own, onward = np.ones(len(step.states)), message[step.targets]
            if step.position in weights:
                # Where nothing but the end can follow, the text is over whatever the model thinks.
                is_free = self.automaton.is_over[step.states]
                own = np.where(is_free, own, weights[step.position][step.classes])
            found.append((own, onward))
            message = _scaled(np.bincount(step.states, own * onward, len(message)))
        return found[::-1]

    def _forward(
        self,
        steps: list[Step],
        backward: list[tuple[np.ndarray, np.ndarray]],
        weights: Mapping[int, np.ndarray],
    ) -> list[np.ndarray]:
        """At each position, how much likelier the constraint makes each class."""
        message, factors = np.ones(len(self.automaton.distance)), []
        for step, (own, onward) in zip(steps, backward, strict=True):
            arriving = message[step.states] * own
            mass = np.bincount(step.classes, arriving * onward, len(self.automaton.sizes))
            factors.append(mass / weights.get(step.position, 1))
            message = _scaled(np.bincount(step.targets, arriving, len(message)))
        return factors


def _tempered(logits: np.ndarray, peaks: np.ndarray, heat: float) -> np.ndarray:
    gaps = logits - peaks
    return np.exp(np.divide(gaps, heat, out=gaps), out=gaps)


def _scaled(message: np.ndarray) -> np.ndarray:
    """The floor also reaches states that no edge reads, since every edge lies on a match."""
    return np.maximum(message / message.max(), LEAST_MESSAGE)
