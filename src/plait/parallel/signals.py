"""Ctrl-C and SIGTERM: the first asks a run to stop, and the second ends it."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from plait.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# Schedulers and `timeout` signal every process, and launchers pass a signal on, so a rank gets
# one request several times over.
REPEAT_SECONDS = 1.0


class Signals:
    """Catches signals in the main thread. Elsewhere Python cannot, and they act as before."""

    def __init__(
        self, on_first: Callable[[signal.Signals], None], *, may_exit: bool = False
    ) -> None:
        """The second raises Interrupted. With `may_exit`, it ends the process instead."""
        self.first: signal.Signals | None = None
        self._on_first, self._may_exit, self._insisted = on_first, may_exit, False

    @contextmanager
    def caught(self) -> Iterator["Signals"]:
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        # A handler runs only when the main thread is back from a collective, which may be never.
        # The wake-up pipe tells another thread at once.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        watcher = threading.Thread(target=self._watch, args=(reader,), daemon=True)
        watcher.start()
        earlier_pipe = signal.set_wakeup_fd(writer)
        earlier = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        try:
            yield self
        finally:
            signal.set_wakeup_fd(earlier_pipe)
            os.write(writer, b"\0")  # closing is not enough, if a child has inherited the pipe
            os.close(writer)
            try:
                watcher.join()
            finally:
                for number, handler in earlier.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.first = self.first or signal.Signals(number)
        if self._insisted:
            self._insisted = False
            raise Interrupted(number)

    def _watch(self, reader: int) -> None:
        quiet_until = None
        with os.fdopen(reader, "rb", buffering=0) as pipe:
            for (number,) in iter(lambda: pipe.read(1), b"\0"):
                if number not in _SIGNALS:
                    continue
                if quiet_until is None:
                    quiet_until = time.monotonic() + REPEAT_SECONDS
                    self._on_first(signal.Signals(number))
                elif time.monotonic() > quiet_until:
                    quiet_until = time.monotonic() + REPEAT_SECONDS
                    self._insist(number)

    def _insist(self, number: int) -> None:
        if self._may_exit:
            os._exit(Interrupted(number).exit_code)
        self._insisted = True
        signal.pthread_kill(threading.main_thread().ident or 0, number)
