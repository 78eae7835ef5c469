"""Putting off Ctrl-C while a model is half changed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Handle SIGINT and SIGTERM at the end of the block. Also a decorator.

    It is for the writes of a call, after its checks: nothing inside should wait for another rank.
    """
    arrived: dict[int, FrameType | None] = {}
    handlers = {}
    try:
        with ExitStack() as undo:
            # Python runs handlers on the main thread alone, and only its own can raise.
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if callable(handler := signal.getsignal(number)):
                        handlers[int(number)] = handler
                        undo.callback(signal.signal, number, handler)
                        signal.signal(number, arrived.__setitem__)
            yield
    finally:
        for code, frame in arrived.items():
            handlers[code](code, frame)
