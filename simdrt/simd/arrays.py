"""Between vectors and NumPy arrays. Neither direction goes past an array's ends."""

from typing import Any

import numpy as np
from numba.core import errors, types
from numba.extending import intrinsic

from simdrt.simd.native_only import native_only
from simdrt.vector import operations
from simdrt.vector.operations.pointers import ADDRESS, Pointers
from simdrt.vector.structs import BYTE, F32, I32, LANES, Tile

ELEMENTS = {types.float32: F32, types.int32: I32, types.uint8: BYTE}


def _pointer_getter(writes: bool) -> Any:
    @intrinsic
    def first_element(typing_context: Any, array: types.Type) -> Any:
        is_row = isinstance(array, types.Array) and (array.ndim, array.layout) == (1, "C")
        if not is_row or array.dtype not in ELEMENTS:
            raise errors.TypingError(
                f"expected a contiguous 1-D array of float32, int32 or uint8, not {array}"
            )
        if writes and not array.mutable:
            raise errors.TypingError("cannot store into a read-only array")
        out = Pointers(ELEMENTS[array.dtype])

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            data = context.make_array(array)(context, builder, args[0]).data
            return out.build(builder, lambda n, t: builder.bitcast(data, ADDRESS))

        return out(array), emit

    return first_element


_source, _destination = _pointer_getter(writes=False), _pointer_getter(writes=True)


@native_only
def _n_inside(array: np.ndarray, index: int) -> int:
    return 0 if index < 0 else min(max(len(array) - int(index), 0), LANES)


@native_only
def load(array: np.ndarray, index: int) -> Tile:
    """out[i] = array[index + i], or 0 past the array's end. Bytes widen to int32.

    A negative index gives all zeros.
    """
    return operations.load_first(_source(array) + index, _n_inside(array, index))


@native_only
def store(array: np.ndarray, index: int, x: Tile) -> None:
    """array[index + i] = x[i], as far as the array goes. A byte takes an int32's low bits.

    A negative index stores nothing.
    """
    operations.store_first(_destination(array) + index, x, _n_inside(array, index))
