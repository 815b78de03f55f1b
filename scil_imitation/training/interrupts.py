"""Deferral of Ctrl-C to the end of an update, where the trainer's state is consistent."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

SignalHandler = Callable[[int, FrameType | None], object]

_NOTICE = b"\nStopping after this update. Press Ctrl-C again to stop immediately.\n"


class DeferredInterrupt:
    """A context manager that holds the first SIGINT until `deliver` or the end of the block.

    A second SIGINT is delivered immediately, so that a blocked update can still be stopped.
    Outside the main thread, which receives no signals, this does nothing.
    """

    def __init__(self) -> None:
        self._previous_handler: SignalHandler | None = None
        self._is_pending = False

    def __enter__(self) -> "DeferredInterrupt":
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            self._previous_handler = handler
            signal.signal(signal.SIGINT, self._handle_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._previous_handler is not None:
            signal.signal(signal.SIGINT, self._previous_handler)
        self.deliver()

    def deliver(self) -> None:
        """Run the previous handler, which usually raises KeyboardInterrupt, if SIGINT is held."""
        if self._is_pending and self._previous_handler is not None:
            self._is_pending = False
            self._previous_handler(signal.SIGINT, None)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self._is_pending:
            self.deliver()
            return
        self._is_pending = True
        # sys.stderr is not reentrant, and the signal may arrive while a progress bar writes to it.
        os.write(2, _NOTICE)
