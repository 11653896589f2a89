"""What the tokenizer's kernels need beyond plain Numba: no reference counting, wide loads and prefetching."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from batchloom.jit import Function, _compile

PADDING = 8
"""How many readable bytes must follow the last word of an array that `load_eight` is used on."""

signed: Callable[[Any], Any] = np.int64
"""Widens an array's element. Numba's arithmetic on narrow and unsigned integers is not Python's."""


def lean(function: Function) -> Function:
    """Like `jit.kernel`, for a function that makes no array. Passing arrays on then costs no atomic operations."""
    return _compile(function, _nrt=False)


def lean_inline(function: Function) -> Function:
    """Like `lean`, for a small helper that is compiled into each of its callers."""
    return _compile(function, _nrt=False, forceinline=True)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _load_eight(typing_context: Any, data: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return types.int64(data, types.int64), generate


def _prefetch(typing_context: Any, array: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.bitcast(_address(context, builder, signature, arguments), cgutils.voidptr_t)
        option = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, option, option, option])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, option(0), option(3), option(1)])  # To read, into every level, as data.
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


load_eight = intrinsic(_load_eight)
"""`load_eight(data, place)` is the little-endian integer in the bytes `data[place : place + 8]`."""

prefetch = intrinsic(_prefetch)
"""`prefetch(array, place)` starts to bring `array.flat[place]` into the processor's cache."""
