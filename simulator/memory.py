"""The bytes of the device's live tensors."""

from collections import Counter
from typing import Any

from simulator.timeline import Stream

_BLOCK = 512  # torch's allocator rounds up to this


class Memory:
    def __init__(self) -> None:
        self._live: Counter[Stream] = Counter()
        self._peaks: Counter[Stream] = Counter()

    @property
    def live(self) -> int:
        return self._live.total()

    @property
    def peak(self) -> int:
        """The allocator keeps a pool for each stream, so their peaks add up."""
        return self._peaks.total()

    def reset_peak(self) -> None:
        self._peaks = self._live.copy()

    def track(self, storage: Any, stream: Stream) -> None:
        """Count a storage until it dies, or again if its size has changed."""
        block = getattr(storage, "block", None)
        if block is None or block.asked != storage.nbytes():
            storage.block = block = None  # The old block goes before the new one comes.
            storage.block = _Block(self._live, stream, storage.nbytes())
            self._peaks[stream] = max(self._peaks[stream], self._live[stream])


class _Block:
    """It lives as an attribute of its storage, and so exactly as long."""

    def __init__(self, live: Counter[Stream], stream: Stream, asked: int) -> None:
        self._live, self._stream, self.asked = live, stream, asked
        self._size = asked + -asked % _BLOCK
        live[stream] += self._size

    def __del__(self) -> None:
        self._live[self._stream] -= self._size
