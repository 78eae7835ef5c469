"""The shape of the source: which part may import which, and through which door."""

import ast
import graphlib
from collections import Counter, defaultdict
from pathlib import Path

import maskgrad as mg

PACKAGE = Path(mg.__file__).parent
TREES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text())
    for path in sorted(PACKAGE.rglob("*.py"))
}
# From the bottom up. Parts in one row do not import each other.
ROWS = [
    "errors",
    "layer_types _torch",
    "kernels core.state",
    "core.distributed",
    "core.sparse",
    "core.selection",
    "core.masks",
    "core.computed",
    "core.running",
    "connections interop",
    "layers gating losses",
    "pruning",
    "inference",
    "compression",
    "diagnostics storage",
    "integrations migrations ops typing",
    "__init__",
]
LEVELS = {part: level for level, row in enumerate(ROWS) for part in row.split()}


def exports(door):
    body = TREES[door].body if door in TREES else []
    return [alias.name for node in body if isinstance(node, ast.ImportFrom) for alias in node.names]


def imports():
    """(importing file, imported file, name or None), also within functions and for typing."""
    for source, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                pairs = [(alias.name, None) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, source
                pairs = [(node.module, alias.name) for alias in node.names]
            else:
                continue
            for module, name in pairs:
                package, *path = module.split(".")
                if package == "maskgrad":
                    # A module by the name of an import, if its folder's door does not offer it.
                    options = [(*path, name), (*path, name, "__init__"), (*path,)]
                    if name in exports((*path, "__init__")) and source[: len(path)] != tuple(path):
                        yield source, (*path, "__init__"), name
                        continue
                    target = next(filter(TREES.get, [*options, (*path, "__init__")]))
                    yield source, target, name if target not in options[:2] else None


def part_of(file):
    return ".".join(file[:2]) if file[0] == "core" else file[0]


def parting(source, target):
    """How many folders the two files share."""
    return next((i for i, (a, b) in enumerate(zip(source, target, strict=False)) if a != b), 0)


def test_imports_run_downward():
    parts = {(part_of(source), part_of(target)) for source, target, _ in imports()}
    assert not [(a, b) for a, b in parts if a != b and LEVELS[b] >= LEVELS[a]]


def test_there_is_no_circle_among_the_files_and_subfolders_of_any_folder():
    needs = defaultdict(set)
    for source, target, _ in imports():
        depth = parting(source, target) + 1
        needs[source[:depth]].add(target[:depth])
    assert list(graphlib.TopologicalSorter(needs).static_order())


def test_a_folder_is_imported_through_its_door():
    for source, target, _ in imports():
        depth = max(parting(source, target), target[0] == "core") + 1
        assert target[depth:] in [(), ("__init__",)], (source, target)


def test_what_other_files_use_has_a_docstring():
    used = {(target, name) for source, target, name in imports() if name}
    assert not [
        (file, node.name)
        for file, tree in TREES.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and (file, node.name) in used
        and "overload" not in map(ast.unparse, node.decorator_list)
        and not ast.get_docstring(node)
    ]


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name
        for file, tree in TREES.items()
        for node in tree.body
        # Each framework's callback is called `MaskCallback`.
        if isinstance(node, ast.ClassDef) and file[0] != "integrations"
    )
    assert [name for name, count in names.items() if count > 1] == []
