"""Pressing Ctrl-C at a chosen place."""

import inspect
import signal
import sys
from contextlib import contextmanager

from torch.utils._python_dispatch import TorchDispatchMode


class at_operation(TorchDispatchMode):
    """Runs `event` just before the tensor operation with this number."""

    def __init__(self, number, event):
        super().__init__()
        self.countdown, self.event = number + 1, event

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.countdown -= 1
        if not self.countdown:
            self.event()
        return operation(*arguments, **keywords or {})


@contextmanager
def at_call(number, event):
    """Runs `event` as the library enters a function for the `number`-th time."""
    entered = []

    def count(frame, *_):
        # Python drops what is raised while a generator is being closed.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if frame.f_globals.get("__name__", "").startswith("maskgrad") and not is_generator:
            entered.append(None)
            if len(entered) == number + 1:
                event()

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(earlier)


def interrupted(place, number, action):
    """Whether a SIGINT at that place stopped `action`, as opposed to its ending first."""
    try:
        with default_handler(), place(number, lambda: signal.raise_signal(signal.SIGINT)):
            action()
    except KeyboardInterrupt:
        return True
    return False


@contextmanager
def default_handler():
    """A test run in the background inherits an ignored SIGINT."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)
