"""The order in which idle slabs are evicted."""

import numpy as np

_GAP = 0  # slab 0 holds the null block, and is never queued
_SCAN_LENGTH = 1024


def counters(length: int) -> memoryview:
    """Return zeros, which take memory only once they are written.

    A memoryview is quicker than numpy for one item, and `np.asarray` gives the same memory for many.
    """
    return np.zeros(length, dtype=np.int32).data


class SlabQueue:
    """A queue of distinct slabs. A history's thousands of slabs join it, or leave from its middle, in one operation.

        log   | 0 0 7 0 0 3 9 0 4 |        a slab that leaves becomes a gap
                ^ first             ^ end

    The gaps are closed when the log is full. It has room for every slab twice, so that is seldom.
    """

    def __init__(self, num_slabs: int) -> None:
        self._log = counters(2 * num_slabs + 1)
        self._places = counters(num_slabs + 1)  # by slab, where it last stood in the log
        self._first = 0
        self._end = 0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __contains__(self, slab: int) -> bool:
        return self._log[self._places[slab]] == slab

    def append(self, slab: int) -> None:
        place = self._reserve(1)
        self._log[place] = slab
        self._places[slab] = place

    def extend(self, slabs: np.ndarray) -> None:
        start = self._reserve(len(slabs))
        np.asarray(self._log)[start : self._end] = slabs
        np.asarray(self._places)[slabs] = np.arange(start, self._end, dtype=np.int32)

    def remove(self, slab: int) -> None:
        self._log[self._places[slab]] = _GAP
        self._length -= 1

    def remove_many(self, slabs: np.ndarray) -> None:
        np.asarray(self._log).put(np.asarray(self._places)[slabs], _GAP)
        self._length -= len(slabs)

    def pop_oldest(self) -> int:
        while self._log[self._first] == _GAP:
            queued = np.flatnonzero(np.asarray(self._log)[self._first : self._first + _SCAN_LENGTH])
            self._first += int(queued[0]) if len(queued) else _SCAN_LENGTH
        slab = self._log[self._first]
        self.remove(slab)
        self._first += 1
        return slab

    def pop_all(self) -> np.ndarray:
        """Empty the queue, and return its slabs, oldest first."""
        used = np.asarray(self._log)[self._first : self._end]
        slabs = used[used != _GAP]
        used[:] = _GAP
        self._first = self._end = self._length = 0
        return slabs

    def _reserve(self, count: int) -> int:
        """Return the place in the log for so many more slabs."""
        if self._end + count > len(self._log):
            self.extend(self.pop_all())
        start = self._end
        self._end += count
        self._length += count
        return start
