"""Raw memory for the kernels: reading a job, claiming its tasks, and moving pointers.

Numba's arrays would cost reference counts, checks for negative indices and seconds of compilation.
Nothing here checks bounds, so every index must come from a validated pattern.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar, get_type_hints

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from maskgrad.kernels.cpu.jit.launcher import Bytes, Floats, Indices

Builder: TypeAlias = ir.IRBuilder
Values: TypeAlias = Sequence[ir.Value]
# What Numba wants of an intrinsic: its signature, and a function that emits its instructions.
Intrinsic: TypeAlias = tuple[Signature, Callable[..., object]]

Element = TypeVar("Element")


class Pointer(Protocol[Element]):
    """A C pointer, as compiled code sees it."""

    def __getitem__(self, index: int) -> Element: ...

    def __setitem__(self, index: int, element: Element) -> None: ...


_FIELD_TYPES: dict[object, types.Type] = {
    int: types.int64,
    Bytes: types.CPointer(types.uint8),
    Floats: types.CPointer(types.float32),
    Indices: types.CPointer(types.int32),
}


def _record_type(record: type) -> types.Type:
    hints = get_type_hints(record, include_extras=True).values()
    fields = [_FIELD_TYPES.get(hint) or _record_type(hint) for hint in hints]
    return types.BaseTuple.from_types(fields, record)


@intrinsic
def read_job(
    _: Context, header: types.Type, plan_class: types.Type, data_class: types.Type
) -> Intrinsic:
    """The two named tuples that `launcher.launch` wrote after the task counter."""
    records = [_record_type(record.instance_class) for record in (plan_class, data_class)]

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        slots = itertools.count(1)

        def read(field: types.Type) -> ir.Value:
            if isinstance(field, types.BaseTuple):
                return context.make_tuple(builder, field, list(map(read, field)))
            word = builder.load(cgutils.gep(builder, arguments[0], next(slots)))
            if isinstance(field, types.CPointer):
                return builder.inttoptr(word, context.get_value_type(field))
            return word

        return read(types.Tuple(records))

    return types.Tuple(records)(header, plan_class, data_class), emit


@intrinsic
def call_kernel(_: Context, address: types.Type, record: types.Type) -> Intrinsic:
    """Call the kernel at `address` with a named tuple, which it gets back from `read_record`.

    The two are compiled apart, so that a variant of one does not compile the other again.
    """

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> None:
        memory = cgutils.alloca_once_value(builder, arguments[1])
        kind = ir.FunctionType(ir.VoidType(), [memory.type])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), [memory])

    return types.void(types.int64, record), emit


@intrinsic
def read_record(_: Context, header: types.Type, record_class: types.Type) -> Intrinsic:
    """The named tuple that `call_kernel` passed."""
    record = _record_type(record_class.instance_class)

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        kind = context.get_value_type(record)
        return builder.load(builder.bitcast(arguments[0], kind.as_pointer()))

    return record(header, record_class), emit


@intrinsic
def claim_task(_: Context, header: types.Type) -> Intrinsic:
    """Atomically increment the counter at `header`, and return its old value."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return builder.atomic_rmw("add", arguments[0], ir.IntType(64)(1), "monotonic")

    return types.int64(header), emit


@intrinsic
def advance(_: Context, pointer: types.Type, count: types.Type) -> Intrinsic:
    """`&pointer[count]`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.int64), emit


@intrinsic(prefer_literal=True)
def as_integers(_: Context, pointer: types.Type, bits: types.Type) -> Intrinsic:
    """The same memory, as signed integers of a constant number of `bits`."""
    result = types.CPointer(types.Integer.from_bitwidth(bits.literal_value))

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(pointer, bits), emit


@intrinsic
def is_given(_: Context, pointer: types.Type) -> Intrinsic:
    """Whether the job has this optional buffer."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return cgutils.is_not_null(builder, arguments[0])

    return types.boolean(pointer), emit


@intrinsic
def keep_rolled(_: Context) -> Intrinsic:
    """Stop LLVM from unrolling the loop around this call, which emits no instruction.

    Unrolled, a loop that needs every register spills some, and its remainder is one more branch.
    """

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> None:
        kind = ir.FunctionType(ir.VoidType(), [])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.sideeffect")
        builder.call(function, [], attrs=["convergent"])

    return types.void(), emit


def emit_prefetch(builder: Builder, pointer: ir.Value, offset: ir.Value) -> None:
    """The instruction of `prefetch`."""
    flag = ir.IntType(32)
    address = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    read, keep_in_all_levels, data_cache = flag(0), flag(3), flag(1)
    builder.call(function, [address, read, keep_in_all_levels, data_cache])


@intrinsic
def prefetch(_: Context, pointer: types.Type, offset: types.Type) -> Intrinsic:
    """Start loading the cache line of `pointer[offset]`, which need not exist."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> None:
        emit_prefetch(builder, *arguments)

    return types.void(pointer, types.int64), emit
