"""The public names and signatures: programs rely on them for good.

After adding to the interface on purpose, `python -m tests.test_public_api` rewrites the list.
"""

import importlib
import inspect
import re
from pathlib import Path

import maskgrad as mg

PINNED = Path(__file__).with_name("public_api.txt")
# The parts of the library call these on each other. The reference leaves them out.
INTERNAL = {"aligned_to", "check_saved_names", "dense_shape", "extra_repr", "pattern", "positions"}
INTEGRATIONS = [
    "lightning.MaskCallback",
    "lightning.load_masks",
    "peft.mask_adapters",
    "transformers.MaskCallback",
]


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def describe(name, thing):
    if inspect.ismodule(thing):
        for member in sorted(thing.__all__):
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"{name}: {thing.__base__.__name__}"
    elif inspect.isclass(thing):
        yield f"{name}{signature_of(thing)}"
        ours = [base for base in thing.__mro__ if base.__module__.startswith("maskgrad")]
        for member in sorted(
            {key for base in ours for key in vars(base) if key[0] != "_"} - INTERNAL
        ):
            yield from describe(f"{name}.{member}", getattr(thing, member))
    else:
        yield f"{name}{signature_of(thing)}" if callable(thing) else name


def public_interface():
    lines = list(describe("mg", mg))
    for name in INTEGRATIONS:
        module, member = name.split(".")
        thing = getattr(importlib.import_module(f"maskgrad.integrations.{module}"), member)
        lines.append(f"mg.integrations.{name}{signature_of(thing)}")
    return lines


def test_signatures_are_as_pinned():
    assert public_interface() == PINNED.read_text().splitlines()


def test_nothing_else_is_public():
    names = {n for n, value in vars(mg).items() if n[0] != "_" and not inspect.ismodule(value)}
    assert names <= set(mg.__all__)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"::: maskgrad\.(\S+)", Path("docs/api.md").read_text())
    for name in mg.__all__:
        thing = getattr(mg, name)
        members = [f"{name}.{m}" for m in thing.__all__] if inspect.ismodule(thing) else [name]
        assert set(members) <= set(listed)


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_interface()) + "\n")
