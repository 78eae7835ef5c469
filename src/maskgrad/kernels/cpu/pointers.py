"""Raw memory for the kernels: reading a job, claiming its tasks, and moving pointers.

Numba's arrays would cost reference counts, checks for negative indices and seconds of compilation.
Nothing here checks bounds, so every index must come from a validated pattern.
"""

import itertools
from typing import Any, get_type_hints

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from maskgrad.kernels.cpu.launcher import Bytes, Floats, Indices

_FIELD_TYPES: dict[Any, Any] = {
    int: types.int64,
    Bytes: types.CPointer(types.uint8),
    Floats: types.CPointer(types.float32),
    Indices: types.CPointer(types.int32),
}


def _record_type(record: type) -> Any:
    hints = get_type_hints(record, include_extras=True).values()
    return types.BaseTuple.from_types([_FIELD_TYPES[hint] for hint in hints], record)


@intrinsic
def read_job(_: Any, header: Any, plan_class: Any, data_class: Any) -> Any:
    """The two named tuples that `launcher.launch` wrote after the task counter."""
    records = [_record_type(record.instance_class) for record in (plan_class, data_class)]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        slots = itertools.count(1)

        def read(field: Any) -> Any:
            word = builder.load(cgutils.gep(builder, arguments[0], next(slots)))
            if isinstance(field, types.CPointer):
                return builder.inttoptr(word, context.get_value_type(field))
            return word

        job = [context.make_tuple(builder, record, list(map(read, record))) for record in records]
        return context.make_tuple(builder, signature.return_type, job)

    return types.Tuple(records)(header, plan_class, data_class), emit


@intrinsic
def claim_task(_: Any, header: Any) -> Any:
    """The next task's number; each goes to exactly one thread."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], ir.IntType(64)(1), "monotonic")

    return types.int64(header), emit


@intrinsic
def advance(_: Any, pointer: Any, count: Any) -> Any:
    """`&pointer[count]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.int64), emit


@intrinsic
def is_given(_: Any, pointer: Any) -> Any:
    """Whether the job has this optional buffer."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.is_not_null(builder, arguments[0])

    return types.boolean(pointer), emit


@intrinsic
def prefetch(_: Any, pointer: Any, offset: Any) -> Any:
    """Start loading the cache line of `pointer[offset]`, which need not exist."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        flag = ir.IntType(32)
        address = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, keep_in_all_levels, data_cache = flag(0), flag(3), flag(1)
        builder.call(function, [address, read, keep_in_all_levels, data_cache])

    return types.void(pointer, types.int64), emit
