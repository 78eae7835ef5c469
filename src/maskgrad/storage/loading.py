"""Loading a file into a model, and taking it out again."""

import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from maskgrad.core import state
from maskgrad.core.distributed import failing_together
from maskgrad.core.masks import is_empty, mask_state, uninterrupted
from maskgrad.errors import MaskError, listed
from maskgrad.pruning import Resize, resize
from maskgrad.storage.container import Contents, checked_path, read_file
from maskgrad.storage.inventory import Inventory
from maskgrad.storage.planning import Planner
from maskgrad.storage.shrunk import plan_resize
from maskgrad.storage.state_dicts import load_state_dict
from maskgrad.storage.switching import Switch
from maskgrad.storage.writes import LoadPlan, by_ref, carry_out

_STALE = "by mg.load, which changed its size, after this optimizer was made. Make a new optimizer."


class Loaded:
    """What `mg.load` returns. While it lives, it keeps a copy of what the load overwrote.

    As a context manager, it undoes the load at the end of the block.
    """

    _regrow: Resize | None = None
    _undone: LoadPlan | None = None
    _switch: Switch | None = None
    _tasks_below: tuple[str, ...] = ()
    _any_base = False

    def __init__(
        self,
        model: nn.Module,
        source: str,
        inverse: LoadPlan,
        regrow: Resize | None = None,
        *,
        any_base: bool = False,
    ) -> None:
        self._any_base = any_base
        self._regrow = regrow
        self._model = model
        self._source = source
        self._tasks_below = _tasks_in(model)
        self._inverse: LoadPlan | None = inverse
        self._register()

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
        undone = self._switch and self._switch.carry_out(self._inverse)
        self._undone = undone or carry_out(self._inverse, Inventory(self._model, with_state=False))
        if self._regrow:
            self._regrow = resize(self._model, self._regrow.like(self._model), _STALE)
        self._inverse = None
        del state.loads[self._model][self]

    @uninterrupted()
    def redo(self) -> None:
        """Bring back what `undo` took out, with any training since the load. Reads no file.

        It does nothing unless the load is undone.
        """
        if self._undone is None:
            return
        smaller = self._regrow and self._regrow.like(self._model)
        self._inverse, self._regrow = _after_resize(
            self._model, smaller, partial(self._put_back, self._undone)
        )
        self._undone = None
        self._register()

    def _register(self) -> None:
        state.loads.setdefault(self._model, weakref.WeakKeyDictionary())[self] = self._source

    def _put_back(self, plan: LoadPlan) -> LoadPlan:
        if not plan.is_task or self._regrow:
            return carry_out(plan, Inventory(self._model, with_state=False))
        others = [task for task in _tasks_in(self._model) if task not in self._tasks_below]
        if others and not self._any_base:
            raise MaskError(f"{self._source}: {_other_task_message(others[-1])}")
        if inverse := self._switch and self._switch.carry_out(plan):
            return inverse
        inventory = Inventory(self._model, with_state=False)
        plan, self._switch = self._adapted_to_base(plan, inventory), Switch(inventory)
        return self._switch.carry_out(plan) or carry_out(plan, inventory)

    def _adapted_to_base(self, plan: LoadPlan, inventory: Inventory) -> LoadPlan:
        """A task's `plan` for a base that may have been pruned, or got another task, meanwhile."""
        writes = {}
        for ref, write in by_ref(plan, inventory).items():
            # Other frozen elements are all that shows of a task whose handle has been dropped.
            has_other_task = not (
                write.has_expected_masks(ref, "frozen") or is_empty(mask_state(ref).frozen)
            )
            if has_other_task and not self._any_base:
                other = f"whatever has frozen elements of {ref.name} since the undo"
                raise MaskError(f"{self._source}: {_other_task_message(other)}")
            if not (ref.has_fixed_masks or write.has_expected_masks(ref, "pruned")):
                masks = write.masks(ref)
                masks = replace(masks, pruned=masks.pruned | mask_state(ref).pruned)
                write = replace(write, state=masks, expected=None)
            writes[inventory.names[ref][0]] = write
        return replace(plan, writes=writes)

    def __enter__(self) -> "Loaded":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<{'Loaded' if self._inverse else 'Undone'}: {self._source}>"


def load(
    model: nn.Module,
    path: str | os.PathLike[str] | Mapping[str, object],
    *,
    any_base: bool = False,
) -> Loaded:
    """Give `model` saved weights with their masks. Returns a handle that undoes it.

    A file's masks replace the model's, except that a task, saved with `only="trainable"`, leaves
    pruned elements pruned. What is damaged or does not fit changes nothing. The file of a shrunk
    model cuts a full-size one to match, so make the optimizer afterwards. For a sharded model or a
    DDP wrapper, every rank calls this.

    Args:
        model: The module to load into, built as the saved one was.
        path: A file of `mg.save`. Or the `state_dict` of a pruned model, which brings its pruned
            elements to a model that has no masks yet.
        any_base: Load a task although the model's frozen values are not those that it was trained
            with, as when it goes on top of another task.

    >>> import copy, tempfile, torch, maskgrad as mg
    >>> base = torch.nn.Embedding(9, 2)
    >>> tuned = mg.train_only(copy.deepcopy(base), mg.at[-1])
    >>> tuned.weight.data[-1] += 1
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     mg.save(tuned, f"{folder}/task.safetensors", only="trainable")
    ...     handle = mg.load(base, f"{folder}/task.safetensors")
    >>> base.weight.equal(tuned.weight)
    True
    >>> handle.undo()
    >>> int((base.weight != tuned.weight).sum())
    2
    """
    if isinstance(path, Mapping):
        return Loaded(model, "state_dict", load_state_dict(model, path))
    source = checked_path(path)
    return load_contents(model, lambda: read_file(source), str(source), any_base=any_base)


def resume(model: nn.Module, path: Path) -> None:
    """`load` for a trainer's checkpoint, whose masks a schedule may have moved on."""
    load_contents(model, lambda: read_file(path), str(path), resuming=True)


def load_contents(
    model: nn.Module,
    read: Callable[[], Contents],
    source: str,
    *,
    resuming: bool = False,
    any_base: bool = False,
) -> Loaded:
    """`load`, from whatever `read` returns. `source` names that in errors.

    When `resuming`, the file's masks replace the model's whatever it holds.
    """
    inventory = Inventory(model)
    groups = inventory.groups(replicas=True)

    def write() -> LoadPlan:
        current = Inventory(model) if smaller else inventory
        planner = Planner(current, contents, is_task=is_task)
        # Apart, since planning may gather shards and must not start on some ranks only.
        with failing_together(groups):
            plan = planner.plan()
            if not any_base:
                _check_base(contents, planner.same_base, _tasks_in(model))
        return carry_out(plan, current)

    try:
        with failing_together(groups):
            contents = read()
            smaller = plan_resize(inventory, contents.manifest)
        is_task = contents.manifest.scope == "trainable" and not resuming
        return Loaded(model, source, *_after_resize(model, smaller, write), any_base=any_base)
    except MaskError as error:
        raise MaskError(f"{source}: {error}") from error.__cause__


def _after_resize(
    model: nn.Module, smaller: Resize | None, write: Callable[[], LoadPlan]
) -> tuple[LoadPlan, Resize | None]:
    """Cut the model if need be and write to it, or do neither. Returns what takes each back."""
    if not smaller:
        return write(), None
    with uninterrupted():
        regrow = resize(model, smaller, _STALE)
        try:
            return write(), regrow
        except BaseException:
            resize(model, regrow, _STALE)
            raise


def _tasks_in(model: nn.Module) -> tuple[str, ...]:
    handles = (each for each in state.loads.get(model, ()) if isinstance(each, Loaded))
    return tuple(each._source for each in handles if each._inverse and each._inverse.is_task)


def _other_task_message(other: str) -> str:
    return (
        f"would go on top of {other}, which is still in the model. Undo that first, or load with "
        "any_base=True to combine them."
    )


def _check_base(contents: Contents, same: dict[str, bool | None], tasks: tuple[str, ...]) -> None:
    if contents.base is None:
        raise MaskError(
            "its record of its base is damaged. Use an undamaged file, or pass any_base=True."
        )
    if tasks and not all(same.values()):
        raise MaskError(_other_task_message(tasks[-1]))
    if others := [name for name, is_same in same.items() if is_same is False]:
        raise MaskError(
            f"was trained on another base: the frozen values of {listed(others)} differ. Load it "
            "into the model that it was trained from, or pass any_base=True."
        )
