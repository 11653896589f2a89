"""The states of a CTC alignment, and the compiled steps that move a row of their costs through time.

Position 0 stands before the first label and position i on the i-th. Each has two states: 2i says the label, and 2i + 1
is the pause after it. A row holds, for each state, the cost of the cheapest path that is there after some frame.
Costs are never negative, so a state that costs more than some complete path cannot lie on the cheapest one.
"""

from typing import NamedTuple

import numpy as np

from batchloom.jit import Array, inline, kernel

_PRUNE_EVERY = 16  # Frames. Finding a row's cheapest state takes longer than a step does.


class Lattice(NamedTuple):
    """What each position may emit, and where a path may jump.

    `label` and `pause` are the columns of the cost matrix that a position's two states pay. `repeat` marks a label
    that needs a pause before it. Between two frames, a path may jump from either state of `stops[a]` to the pause of
    a later `stops[b]`, for `depart[a] + arrive[b]`, which is positive.
    """

    label: Array
    pause: Array
    repeat: Array
    stops: Array
    depart: Array
    arrive: Array

    @classmethod
    def plain(cls, labels: Array, blank: int) -> "Lattice":
        """Return the textbook lattice: every label in order, blanks between them, no jumps."""
        label = np.concatenate(([blank], labels)).astype(np.uint32)
        repeat = np.concatenate(([False], label[1:] == label[:-1]))
        return cls(label, np.full_like(label, blank), repeat, np.zeros(0, np.int64), np.zeros(0), np.zeros(0))

    def between(self, first: int, last: int) -> "Lattice":
        """Return the part from position `first` to `last` inclusive, numbered from 0."""
        part, stops = slice(first, last + 1), slice(*np.searchsorted(self.stops, [first, last + 1]))
        jumps = self.stops[stops] - first, self.depart[stops], self.arrive[stops]
        return Lattice(self.label[part], self.pause[part], self.repeat[part], *jumps)

    @property
    def frames_needed(self) -> int:
        """The length of the shortest path that jumps over nothing."""
        return len(self.label) - 1 + int(self.repeat.sum())


@inline
def _least(first: float, second: float) -> float:
    return first if first < second else second  # Unlike `min`, this compiles to one vector instruction.


@kernel
def _jump(lattice: Lattice, on: Array, after: Array, low: int, high: int, limit: float) -> int:
    """Take every jump out of positions `low` to `high`; return `high`, raised to cover those within `limit`."""
    stops, depart, arrive = lattice.stops, lattice.depart, lattice.arrive
    first, last = np.searchsorted(stops, low), np.searchsorted(stops, high)
    airborne = np.inf
    for stop in range(np.uint64(first), np.uint64(last)):
        position = np.uint64(stops[stop])
        leaving = _least(on[position], after[position]) + depart[stop]
        after[position] = _least(after[position], airborne + arrive[stop])
        airborne = _least(airborne, leaving)
    for stop in range(last, len(stops)):
        # Half the difference is what the labels so far cost to jump over: unlike `arrive`, it never falls.
        if airborne == np.inf or airborne + (arrive[stop] - depart[stop]) / 2 > limit:
            break
        on[high : stops[stop] + 1] = np.inf
        after[high : stops[stop] + 1] = np.inf
        after[stops[stop]] = airborne + arrive[stop]
        high = stops[stop] + 1
    return high


@kernel
def _step(
    frame: Array, label: Array, pause: Array, repeat: Array, on: Array, after: Array, new_on: Array, new_after: Array
) -> None:
    new_on[0] = on[0] + frame[label[0]]
    for position in range(len(on)):
        new_after[position] = _least(after[position], on[position]) + frame[pause[position]]
    for before in range(len(on) - 1):
        direct = np.inf if repeat[before + 1] else on[before]
        new_on[before + 1] = _least(_least(on[before + 1], after[before]), direct) + frame[label[before + 1]]


@kernel
def sweep(
    costs: Array, lattice: Lattice, start: Array, low: int, bound: float, beam: float, history: Array
) -> tuple[Array, int]:
    """Carry `start`, the (2, n) costs of the positions from `low`, through every frame; return the same for the end.

    Positions at either edge are dropped once they cost more than `bound`, or than `beam` above the row's best. With
    an infinite beam, every state within `bound` gets its exact cost. Unless `history` is empty, it receives the row
    that each frame starts from.
    """
    size, high, limit = len(lattice.label), low + start.shape[1], bound
    on, after, new_on, new_after = np.empty(size), np.empty(size), np.empty(size), np.empty(size)
    on[low:high], after[low:high] = start[0], start[1]
    for time in range(len(costs)):
        if time % _PRUNE_EVERY == 0:
            if beam < np.inf:
                limit = min(bound, min(on[low:high].min(), after[low:high].min()) + beam)
            while low + 1 < high and _is_beyond(on[low], after[low], limit):
                low += 1
            while low + 1 < high and _is_beyond(on[high - 1], after[high - 1], limit):
                high -= 1
        if len(history):
            history[time, 0, low:high], history[time, 1, low:high] = on[low:high], after[low:high]
        if len(lattice.stops):
            high = _jump(lattice, on, after, low, high, limit)
        if high < size:
            on[high] = after[high] = np.inf
            high += 1
        label, pause, repeat = lattice.label[low:high], lattice.pause[low:high], lattice.repeat[low:high]
        _step(costs[time], label, pause, repeat, on[low:high], after[low:high], new_on[low:high], new_after[low:high])
        on, after, new_on, new_after = new_on, new_after, on, after
    end = np.empty((2, high - low))
    end[0], end[1] = on[low:high], after[low:high]
    return end, low


@inline
def _is_beyond(on: float, after: float, limit: float) -> bool:
    cost = _least(on, after)
    return cost > limit or cost == np.inf


@kernel
def _into_pause(lattice: Lattice, on: Array, after: Array, position: int) -> tuple[float, int]:
    """Return the cost of being in the pause of `position` once jumps are taken, and the state that leads there."""
    cost, state = after[position], 2 * position + 1
    target = np.searchsorted(lattice.stops, position)
    if target < len(lattice.stops) and lattice.stops[target] == position:
        for stop in range(target - 1, -1, -1):
            source = lattice.stops[stop]
            jumped = _least(on[source], after[source]) + lattice.depart[stop] + lattice.arrive[target]
            if jumped < cost:
                cost, state = jumped, 2 * source + (after[source] <= on[source])
    return cost, state


@kernel
def trace_back(lattice: Lattice, history: Array, state: int, path: Array) -> int:
    """Fill `path` with each frame's state, ending in `state`; return the state before the first frame.

    Ties go to the later state.
    """
    for time in range(len(history) - 1, -1, -1):
        path[time] = state
        on, after, position = history[time, 0], history[time, 1], state // 2
        if state % 2:
            cost, state = _into_pause(lattice, on, after, position)
            if on[position] < cost:
                state = 2 * position
        elif position:
            cost, source = _into_pause(lattice, on, after, position - 1)
            if not lattice.repeat[position] and on[position - 1] < cost:
                cost, source = on[position - 1], 2 * position - 2
            if cost < on[position]:
                state = source
    return state
