"""Holding back Ctrl-C and SIGTERM until a run can be saved."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class HeldSignals:
    """While entered, it notes a signal in place of acting on it. A second Ctrl-C does not wait.

    Attributes:
        received: The number of the signal that is held, or 0.
    """

    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def release(self, number: int) -> None:
        """End the program for a signal, after any handler that it had for it. 0 does nothing."""
        if not number:
            return
        if callable(handler := self._handlers.get(number)):
            handler(number, None)
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + number)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
