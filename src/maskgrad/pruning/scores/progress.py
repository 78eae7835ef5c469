"""A progress bar that appears only on a terminal, and only once the work has taken a while."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 1.0


@contextmanager
def progress_bar(label: str | None, total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that takes the count done and a remark. No label means no bar."""
    start = time.monotonic()
    bar: Progress | None = None

    def show(count: int, remark: str) -> None:
        nonlocal bar
        if label and bar is None and time.monotonic() - start >= _QUIET_SECONDS:
            bar = _new_bar()
            # Older versions of rich print an empty line when they stop a disabled bar.
            if not bar.disable:
                stack.enter_context(bar)
            bar.add_task(label, total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=count, description=f"{label} {remark}".strip())

    with ExitStack() as stack:
        yield show


def _new_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
