"""One offer for each tensor, for the least loss within a number of bytes.

Steps up are taken in the order of loss saved for each byte, which is the best there is wherever a
step ends. The bytes that are too few for the next step are then spent by an exact search, on a grid
that depends on that step alone. So more room never gives more loss.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ggufkit.container.types import TensorType
from ggufkit.units import ceil_div

_CELLS = 512


class Offer(NamedTuple):
    size: int
    loss: float
    type: TensorType


class Knapsack:
    def __init__(self, offers: Mapping[str, Sequence[Offer]]) -> None:
        self._offers = {name: _worthwhile(each) for name, each in offers.items()}
        steps = []
        for name, each in self._offers.items():
            hull = _lower_hull(each)
            steps += [(_slope(a, b), name, b) for a, b in itertools.pairwise(hull)]
        self._steps = [(name, offer) for _, name, offer in sorted(steps, key=lambda s: s[0])]
        self.least = sum(each[0].size for each in self._offers.values())
        self.most = sum(each[-1].size for each in self._offers.values())

    def best(self, room: int) -> dict[str, Offer]:
        """`room` is at least `least`."""
        taken, left = {name: each[0] for name, each in self._offers.items()}, room - self.least
        for name, offer in self._steps:
            if (extra := offer.size - taken[name].size) > left:
                return taken | self._with_the_rest(taken, left, ceil_div(extra, _CELLS))
            taken[name], left = offer, left - extra
        return taken

    def _with_the_rest(self, taken: Mapping[str, Offer], left: int, unit: int) -> dict[str, Offer]:
        cells = left // unit
        saved, turns = np.zeros(cells + 1), []  # by cells spent at most
        for name, now in taken.items():
            options = [
                (cost, offer)
                for offer in self._offers[name]
                if 0 < (cost := ceil_div(offer.size - now.size, unit)) <= cells
            ]
            before, picks = saved.copy(), np.full(cells + 1, -1)
            for number, (cost, offer) in enumerate(options):
                then = before[:-cost] + (now.loss - offer.loss)
                better = then > saved[cost:]
                saved[cost:][better], picks[cost:][better] = then[better], number
            turns.append((name, options, picks))
        more = {}
        for name, options, picks in reversed(turns):
            if picks[cells] >= 0:
                cost, more[name] = options[picks[cells]]
                cells -= cost
        return more


def _worthwhile(offers: Sequence[Offer]) -> list[Offer]:
    """By size, each with less loss than the one before."""
    kept: list[Offer] = []
    for offer in sorted(offers, key=lambda each: each[:2]):
        if not kept or offer.loss < kept[-1].loss:
            kept.append(offer)
    return kept


def _slope(smaller: Offer, larger: Offer) -> float:
    return (larger.loss - smaller.loss) / (larger.size - smaller.size)


def _lower_hull(offers: Sequence[Offer]) -> list[Offer]:
    hull: list[Offer] = []
    for offer in offers:
        while hull[1:] and _slope(hull[-2], hull[-1]) > _slope(hull[-1], offer):
            hull.pop()
        hull.append(offer)
    return hull
