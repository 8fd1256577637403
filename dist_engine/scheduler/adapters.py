"""Which adapter is in which of the replica's slots."""

from collections import Counter

from dist_engine.step import NO_SLOT, AdapterOperation, FillSlot


class SlotTable:
    """An adapter keeps its slot while a running request uses it, and after that until another needs the slot.

    Adapters are named by their digests. The empty digest is the base model's, which needs no slot.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: dict[str, int] = {}  # the least recently used first
        self._users: Counter[str] = Counter()  # only of the adapters in use
        self._operations: list[AdapterOperation] = []  # for the step that is being scheduled

    def slot_of(self, adapter: str) -> int:
        return self._slots.get(adapter, NO_SLOT)

    def has_room_for(self, adapter: str) -> bool:
        return not adapter or adapter in self._users or len(self._users) < self._num_slots

    def acquire(self, adapter: str) -> None:
        """Count one more running request of an adapter for which there is room."""
        if not adapter:
            return
        if adapter not in self._slots:
            self._slots[adapter] = self._vacate()
            self._operations.append(FillSlot(self._slots[adapter], adapter))
        self._users[adapter] += 1

    def release(self, adapter: str) -> None:
        if not adapter:
            return
        self._users[adapter] -= 1
        if self._users[adapter] == 0:
            del self._users[adapter]
            self._slots[adapter] = self._slots.pop(adapter)

    def take_operations(self) -> list[AdapterOperation]:
        operations = self._operations
        self._operations = []
        return operations

    def _vacate(self) -> int:
        if len(self._slots) < self._num_slots:
            return len(self._slots)
        unused = next(adapter for adapter in self._slots if adapter not in self._users)
        return self._slots.pop(unused)
