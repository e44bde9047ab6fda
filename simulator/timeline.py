"""When each op runs: the host's clock, streams, events and the links that collectives share."""

import threading
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

from simulator import prices

# The host blocks once so many launches are waiting.
_LAUNCH_QUEUE = 1024


class Stream:
    def __init__(self) -> None:
        self.last_end = 0.0  # of its own work
        self.blocked_until = 0.0  # by other streams' work

    @property
    def free_at(self) -> float:
        return max(self.last_end, self.blocked_until)

    def wait_until(self, moment: float) -> None:
        self.blocked_until = max(self.blocked_until, moment)


class Link:
    """A transfer takes the gaps that earlier ones have left, so no bandwidth is used twice."""

    def __init__(self) -> None:
        self._busy: list[tuple[float, float]] = []

    def transfer(self, start: float, seconds: float) -> float:
        """Return when it ends."""
        if not seconds:
            return start
        first = last = bisect_right(self._busy, start, key=lambda span: span[1])
        end = start + seconds
        while last < len(self._busy) and self._busy[last][0] < end:
            busy_from, busy_until = self._busy[last]
            end += busy_until - max(busy_from, start)
            last += 1
        earliest = min(start, self._busy[first][0]) if last > first else start
        self._busy[first:last] = [(earliest, end)]
        return end


class Timeline:
    def __init__(self) -> None:
        self.host = 0.0
        self.main = Stream()
        self.nvlink, self.network = Link(), Link()
        self.to_device, self.to_host = Link(), Link()
        # The main stream's time, by what it ran or waited for.
        self.spent: Counter[str] = Counter()
        self._streams = [self.main]
        self._queued: deque[float] = deque(maxlen=_LAUNCH_QUEUE)
        self._launching_thread = threading.current_thread()
        self._local = threading.local()

    def new_stream(self) -> Stream:
        self._streams.append(Stream())
        return self._streams[-1]

    @property
    def current(self) -> Stream:
        return getattr(self._local, "stream", self.main)

    @contextmanager
    def using(self, stream: Stream) -> Iterator[None]:
        before, self._local.stream = self.current, stream
        try:
            yield
        finally:
            self._local.stream = before

    @property
    def in_background(self) -> bool:
        return threading.current_thread() is not self._launching_thread

    def run_kernel(self, kind: str, seconds: float) -> None:
        stream = self.current
        stream.last_end = self.launch(stream) + seconds
        if stream is not self.main:  # Kernels share one GPU, whatever their stream.
            self.main.last_end += seconds
        self.spent[kind] += seconds

    def run_transfer(self, stream: Stream, start: float, end: float) -> None:
        stream.last_end = end
        if stream is self.main:
            self.spent["exposed traffic"] += end - start

    def launch(self, stream: Stream) -> float:
        """Spend the host's time on an op, and return when the stream can start it."""
        if not self.in_background:
            oldest = self._queued[0] if len(self._queued) == _LAUNCH_QUEUE else 0.0
            self.host = max(self.host, oldest) + prices.HOST
        start = max(self.host, stream.free_at)
        self._queued.append(start)
        if stream is self.main:
            self._count_idle_time(start)
        return start

    def wait_on_host(self, moment: float) -> None:
        if not self.in_background:
            self.host = max(self.host, moment)

    def drain(self) -> float:
        """Wait for every stream, and return the time."""
        self.wait_on_host(max(stream.free_at for stream in self._streams))
        self.main.wait_until(max(stream.free_at for stream in self._streams))
        self._count_idle_time(max(self.host, self.main.free_at))
        return self.host

    def _count_idle_time(self, until: float) -> None:
        self.spent["exposed traffic"] += self.main.free_at - self.main.last_end
        self.spent["waiting for the host"] += until - self.main.free_at
        self.main.last_end = until
