"""Drawing under an automaton, by forward-backward over the positions of a pass.

The model gives each position a distribution of its own. Their product is conditioned on the text
being able to match within its length, and one path is drawn from that. So any of the path's tokens
may be revealed, alone or together.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.patterns.automaton import END, Automaton
from dlmengine.samplers.tokens import Draws

# Floors, so that a path that is possible never rounds to impossible.
LEAST_WEIGHT, LEAST_MESSAGE = 1e-100, 1e-100


class Step(NamedTuple):
    """The edges that one position can take."""

    position: int
    states: np.ndarray
    classes: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    onward: np.ndarray  # the weight of all the ways on from each target


class Constraint:
    """One row's. The canvas from `start` to `end` must lead from `state` to a full match."""

    def __init__(
        self, automaton: Automaton, state: int, start: int, end: int, mask_id: int
    ) -> None:
        self.automaton, self.end, self.mask_id = automaton, end, mask_id
        self._known = start, state  # a position before which all is final, and its state

    def condition(
        self,
        canvas: np.ndarray,
        at: np.ndarray,
        logits: Tensor,
        draws: Draws,
        draw: Callable[[Tensor, Draws], int],
    ) -> None:
        """Draw a path into `draws`, and turn `logits` [N, V] into those of its marginals.

        Top-k and top-p act on each token given those before it, so they always leave one.
        """
        rows = {position: row for row, position in enumerate(at.tolist()) if position < self.end}
        if not rows:
            return
        self._known = self._settled(canvas)
        heat = float(draws.table["temperature"][0]) or 1.0
        classes = torch.from_numpy(self.automaton.classes).to(logits.device)

        def tilted(row: int, factors: np.ndarray) -> Tensor:
            """The logits, with each token's probability times its class's factor."""
            shifts = (torch.from_numpy(factors / factors.max()).log() * heat).to(logits)
            return logits[row] + shifts.index_select(0, classes)

        if len(rows) == 1:  # with no path to agree with, it is drawn along with other rows
            logits[0] = tilted(0, self.factors(canvas, int(at[0])))
            return
        weights = {at: self._weights(logits[row], classes, heat) for at, row in rows.items()}
        steps = self._backward(canvas, weights, max(rows))
        state = self._known[1]
        for step, factors in zip(steps, self._forward(steps, weights), strict=True):
            token = int(canvas[step.position])
            if (row := rows.get(step.position)) is not None:
                own, given = step.states == state, np.zeros_like(factors)
                given[step.classes[own]] = step.onward[own]
                token = draws.table["token"][row] = draw(
                    tilted(row, given)[None], draws[row : row + 1]
                )
                logits[row] = tilted(row, factors)
            state = self.automaton.after(state, token)

    def factors(self, canvas: np.ndarray, position: int) -> np.ndarray:
        """For each class, 1 if the text can still match with it at `position`."""
        canvas = canvas.copy()
        canvas[position] = self.mask_id
        steps = self._backward(canvas, {}, position)
        step = steps[position - steps[0].position]
        factors = np.zeros(len(self.automaton.sizes))
        factors[step.classes[step.onward > 0]] = 1
        return factors

    def _settled(self, canvas: np.ndarray) -> tuple[int, int]:
        """The first mask's position, and the state there."""
        position, state = self._known
        while canvas[position] != self.mask_id:
            position, state = position + 1, self.automaton.after(state, canvas[position])
        return position, state

    def _weights(self, logits: Tensor, classes: Tensor, heat: float) -> np.ndarray:
        """Each class's probability."""
        p = logits.double().sub_(logits.max()).div_(heat).exp_()
        mass = torch.bincount(classes, p, len(self.automaton.sizes)).cpu().numpy()
        return np.maximum(mass / mass.sum(), LEAST_WEIGHT)

    def _backward(
        self, canvas: np.ndarray, weights: Mapping[int, np.ndarray], last: int
    ) -> list[Step]:
        """From the first mask to `last`, or to the last revealed token if that is later."""
        automaton, count = self.automaton, len(self.automaton.distance)
        first, state = self._settled(canvas)
        last = int(np.flatnonzero(canvas[: self.end] != self.mask_id).max(initial=last))

        reachable, states = [], np.array([state])
        for position in range(first, last + 1):
            edges = automaton.edges_from(states)
            is_kept = automaton.distance[edges[2]] < self.end - position
            if canvas[position] != self.mask_id:
                is_kept &= edges[1] == automaton.classes[canvas[position]]
            reachable.append((position, edges := edges[:, is_kept]))
            states = np.flatnonzero(np.bincount(edges[2]))

        steps, message = [], np.ones(count)
        for position, (states, classes, targets) in reversed(reachable):
            own = weights[position][classes] if position in weights else np.ones(len(classes))
            # Where nothing but the end can follow, the text is over whatever the model thinks.
            is_only = automaton.offsets[states + 1] - automaton.offsets[states] == 1
            own[is_only & (classes == END)] = 1
            steps.append(Step(position, states, classes, targets, own, message[targets]))
            message = _scaled(np.bincount(states, own * message[targets], count))
        return steps[::-1]

    def _forward(self, steps: list[Step], weights: Mapping[int, np.ndarray]) -> list[np.ndarray]:
        """At each position, how much likelier the constraint makes each class."""
        message, factors = np.ones(len(self.automaton.distance)), []
        for step in steps:
            arriving = message[step.states] * step.weights
            mass = np.bincount(step.classes, arriving * step.onward, len(self.automaton.sizes))
            factors.append(_scaled(mass / weights.get(step.position, 1)))
            message = _scaled(np.bincount(step.targets, arriving, len(message)))
        return factors


def _scaled(message: np.ndarray) -> np.ndarray:
    return np.maximum(message / message.max(), LEAST_MESSAGE) * (message > 0)
