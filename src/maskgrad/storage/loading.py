"""Loading a file into a model, and taking it out again."""

import os
import weakref
from collections.abc import Callable

from torch import nn

from maskgrad.core import state
from maskgrad.core.distributed import failing_together
from maskgrad.errors import MaskError
from maskgrad.storage.container import Contents, checked_path, read_file
from maskgrad.storage.inventory import Inventory
from maskgrad.storage.planning import Planner
from maskgrad.storage.writes import LoadPlan, carry_out


class Loaded:
    """What `mg.load` returns. While it lives, it keeps a copy of what the load overwrote.

    As a context manager, it undoes the load at the end of the block.
    """

    def __init__(self, model: nn.Module, source: str, inverse: LoadPlan) -> None:
        self._model = model
        self._source = source
        self._inverse: LoadPlan | None = inverse
        state.loads.setdefault(model, weakref.WeakKeyDictionary())[self] = source

    def undo(self) -> None:
        """Give back the earlier masks, and the earlier bits of all that the load wrote.

        A second call does nothing.
        """
        if self._inverse is None:
            return
        *_, (last, source) = state.loads[self._model].items()
        if last is not self:
            raise MaskError(
                f"{self._source}: cannot be undone yet, because {source} was loaded over it. "
                "Undo that load first."
            )
        carry_out(self._inverse, Inventory(self._model))
        self._inverse = None
        del state.loads[self._model][self]

    def __enter__(self) -> "Loaded":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<{'Loaded' if self._inverse else 'Undone'}: {self._source}>"


def load(model: nn.Module, path: str | os.PathLike[str]) -> Loaded:
    """Give `model` the weights and masks in a file of `mg.save`. Returns a handle with `undo()`.

    The file's masks replace the model's. A file that is damaged or does not fit changes nothing.
    For a sharded model or a DDP wrapper, every rank calls this.

    >>> import tempfile, torch, maskgrad as mg
    >>> tuned, base = mg.train_only(torch.nn.Embedding(9, 2), mg.at[-1]), torch.nn.Embedding(9, 2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     mg.save(tuned, f"{folder}/task.safetensors", only="trainable")
    ...     handle = mg.load(base, f"{folder}/task.safetensors")
    >>> int((base.weight == tuned.weight).sum())
    2
    >>> handle.undo()
    >>> int((base.weight == tuned.weight).sum())
    0
    """
    source = checked_path(path)
    return load_contents(model, lambda: read_file(source), str(source))


def load_contents(model: nn.Module, read: Callable[[], Contents], source: str) -> Loaded:
    """`load`, from whatever `read` returns. `source` names that in errors."""
    inventory = Inventory(model)
    try:
        with failing_together(inventory.groups(replicas=True)):
            contents = read()
        # Apart, since planning may gather shards and must not start on some ranks only.
        with failing_together(inventory.groups(replicas=True)):
            plan = Planner(inventory, contents).plan()
        return Loaded(model, source, carry_out(plan, inventory))
    except MaskError as error:
        raise MaskError(f"{source}: {error}") from error.__cause__
