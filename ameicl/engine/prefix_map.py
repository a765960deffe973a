"""A bounded map from token sequences to values, searched by longest common prefix."""

from bisect import bisect_left, insort
from collections import OrderedDict
from typing import Generic, TypeVar

from ameicl.engine.job import Ids, shared_length

T = TypeVar("T")


class PrefixMap(Generic[T]):
    """Drops the least recently used entries once their sizes add up to more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._sorted: list[Ids] = []
        self._entries: OrderedDict[Ids, tuple[T, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def longest(self, ids: Ids) -> tuple[int, T | None]:
        """The most leading tokens that `ids` shares with an entry, and that entry's value."""
        at = bisect_left(self._sorted, ids)
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        shared, key = max(((shared_length(ids, k), k) for k in neighbours), default=(0, b""))
        if shared == 0:
            return 0, None
        self._entries.move_to_end(key)
        return shared, self._entries[key][0]

    def put(self, ids: Ids, value: T, size: int) -> None:
        if size > self.capacity or ids in self._entries:
            return
        insort(self._sorted, ids)
        self._entries[ids] = (value, size)
        self.size += size
        while self.size > self.capacity:
            key, (_, freed) = self._entries.popitem(last=False)
            del self._sorted[bisect_left(self._sorted, key)]
            self.size -= freed

    def clear(self) -> None:
        self._sorted.clear()
        self._entries.clear()
        self.size = 0
