"""A request's routed experts, from the steps that compute them until an output reports them."""


class UnreportedRouting:
    """The entries of consecutive positions. They are not cached, so a request must compute all from `first` on."""

    def __init__(self, first: int) -> None:
        self.first = first
        self._entries = bytearray()
        self._entry_bytes = 0

    def record(self, start: int, entries: bytes, entry_bytes: int) -> None:
        """Take a step's entries from position `start` on. They replace any of drafts, or from before a preemption."""
        self._entry_bytes = entry_bytes
        kept = max(start - self.first, 0)
        skipped = max(self.first - start, 0)
        self._entries[kept * entry_bytes :] = entries[skipped * entry_bytes :]

    def take(self, stop: int) -> bytes:
        """Return the entries up to this position, and forget those after it, which are rejected drafts'."""
        taken = bytes(self._entries[: (stop - self.first) * self._entry_bytes])
        self._entries.clear()
        self.first = stop
        return taken
