"""The global stream of batches: finding a batch by its index, planning as few windows as possible."""

from bisect import bisect_right, insort
from functools import lru_cache
from typing import NamedTuple

from batchloom.plan.mixing import Mix
from batchloom.plan.window import Placement, Planner, Window


class Position(NamedTuple):
    """Batch `index` of pass `epoch`, which is batch `offset` of that pass's window number `window`."""

    epoch: int
    index: int  # type: ignore[assignment]
    window: int
    offset: int


class Stream:
    """How many batches a window yields is known only once it is planned, so a cold jump plans all earlier windows.

    A `Position` is a short cut: from one, only the windows ahead are planned.
    """

    def __init__(self, planner: Planner, mix: Mix, *, drop_last: bool = False) -> None:
        self.planner, self.mix, self._drop_last = planner, mix, drop_last
        self.windows = mix.windows
        # For the passes lately visited, the (first batch, number) of every window whose start is known.
        self._starts = lru_cache(maxsize=4)(lambda epoch: [(0, 0)])
        self.window = lru_cache(maxsize=3)(self._plan)

    def _plan(self, epoch: int, number: int) -> Window:
        window = self.planner.plan(self.mix.cursors(epoch, number), self.mix.cursors(epoch, number + 1))
        if self._drop_last and number + 1 == self.windows:
            return window.without_incomplete_batch()
        return window

    def remember(self, position: Position) -> None:
        """Take note of where `position`'s window starts."""
        starts, start = self._starts(position.epoch), (position.index - position.offset, position.window)
        if starts[bisect_right(starts, start) - 1] != start:
            insort(starts, start)

    def find(self, epoch: int, index: int) -> Position | None:
        """Return the position of a batch, or None if the pass ends before it."""
        starts = self._starts(epoch)
        first, window = starts[bisect_right(starts, index, key=lambda start: start[0]) - 1]
        return self.advance(Position(epoch, first, window, 0), index - first)

    def advance(self, position: Position, batches: int) -> Position | None:
        """Return the position that many batches later, or None if the pass ends before it."""
        epoch, index, window, offset = position
        index, offset = index + batches, offset + batches
        while window != self.windows:
            count = self.window(epoch, window).batches
            if offset < count:
                return Position(epoch, index, window, offset)
            window, offset = window + 1, offset - count
            self.remember(Position(epoch, index, window, offset))
        return None

    def placement(self, position: Position) -> Placement:
        return self.window(position.epoch, position.window).placement(position.offset)

    def batches(self, epoch: int) -> int:
        """Return the number of batches in a pass of a finite stream."""
        self.find(epoch, 2**62)
        return self._starts(epoch)[-1][0]
