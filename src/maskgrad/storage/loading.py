"""Loading a file into a model, and taking it out again."""

import os
import weakref
from collections.abc import Callable

from torch import nn

from maskgrad.core import state
from maskgrad.core.distributed import failing_together
from maskgrad.core.masks import uninterrupted
from maskgrad.errors import MaskError
from maskgrad.pruning import Resize, resize
from maskgrad.storage.container import Contents, checked_path, read_file
from maskgrad.storage.inventory import Inventory
from maskgrad.storage.planning import Planner
from maskgrad.storage.shrunk import plan_resize
from maskgrad.storage.writes import LoadPlan, carry_out

_STALE = "by mg.load, which changed its size, after this optimizer was made. Make a new optimizer."


class Loaded:
    """What `mg.load` returns. While it lives, it keeps a copy of what the load overwrote.

    As a context manager, it undoes the load at the end of the block.
    """

    _regrow: Resize | None = None

    def __init__(
        self, model: nn.Module, source: str, inverse: LoadPlan, regrow: Resize | None = None
    ) -> None:
        self._regrow = regrow
        self._model = model
        self._source = source
        self._inverse: LoadPlan | None = inverse
        state.loads.setdefault(model, weakref.WeakKeyDictionary())[self] = source

    @uninterrupted()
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
        if self._regrow:
            resize(self._model, self._regrow.like(self._model), _STALE)
        self._inverse = self._regrow = None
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
    The file of a shrunk model cuts a full-size one to match, so make the optimizer afterwards.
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
            smaller = plan_resize(inventory, contents.manifest)
        if smaller:
            return _load_smaller(model, contents, smaller, source)
        # Apart, since planning may gather shards and must not start on some ranks only.
        with failing_together(inventory.groups(replicas=True)):
            plan = Planner(inventory, contents).plan()
        return Loaded(model, source, carry_out(plan, inventory))
    except MaskError as error:
        raise MaskError(f"{source}: {error}") from error.__cause__


@uninterrupted()
def _load_smaller(model: nn.Module, contents: Contents, smaller: Resize, source: str) -> Loaded:
    regrow = resize(model, smaller, _STALE)
    try:
        inventory = Inventory(model)
        inverse = carry_out(Planner(inventory, contents).plan(), inventory)
    except BaseException:
        resize(model, regrow, _STALE)
        raise
    return Loaded(model, source, inverse, regrow)
