"""Kernels without tiles, which read a pattern once from start to end."""

from typing import Any, NamedTuple

from maskgrad.kernels.cpu.compiler import kernel_family
from maskgrad.kernels.cpu.launcher import Floats, Indices
from maskgrad.kernels.cpu.pointers import advance, claim_task, read_job


class Rows(NamedTuple):
    tasks: int
    first_row: int
    rows: int
    columns: int
    starts: Indices
    entry_columns: Indices


class Block(NamedTuple):
    values: Floats
    dense: Floats


@kernel_family
def copy_kernel(expands: bool) -> Any:
    """The kernel that expands values into a dense block of rows, or collects them from it."""

    def copy(header: Any) -> None:
        plan, data = read_job(header, Rows, Block)
        starts = advance(plan.starts, plan.first_row)
        task = claim_task(header)
        while task < plan.tasks:
            for row in range(plan.rows * task // plan.tasks, plan.rows * (task + 1) // plan.tasks):
                dense = advance(data.dense, row * plan.columns)
                if expands:
                    for column in range(plan.columns):
                        dense[column] = 0.0
                    for entry in range(starts[row], starts[row + 1]):
                        dense[plan.entry_columns[entry]] = data.values[entry]
                else:
                    for entry in range(starts[row], starts[row + 1]):
                        data.values[entry] = dense[plan.entry_columns[entry]]
            task = claim_task(header)

    return copy
