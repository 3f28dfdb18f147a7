"""Between vectors and NumPy arrays. Neither direction goes past an array's ends."""

from typing import Any

import numpy as np
from numba.core import errors, types
from numba.extending import intrinsic

from simdrt.codegen import operations
from simdrt.codegen.operations.pointers import ADDRESS, Pointers
from simdrt.codegen.structs import BYTE, F32, I32, LANES, Tile
from simdrt.simd.native_only import native_only

ELEMENTS = {types.float32: F32, types.int32: I32, types.uint8: BYTE}
_signed: Any = np.int64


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
def _lanes_inside(array: np.ndarray, index: int) -> tuple[int, int]:
    first = min(max(index, -LANES), len(array))
    return max(-first, 0), min(len(array) - first, LANES)


@native_only
def load(array: np.ndarray, index: int) -> Tile:
    """out[i] = array[index + i], or 0 outside the array: no index wraps. Bytes widen to int32."""
    start, stop = _lanes_inside(array, _signed(index))
    return operations.load_some(_source(array) + index, start, stop)


@native_only
def store(array: np.ndarray, index: int, x: Tile) -> None:
    """array[index + i] = x[i], where that is inside the array. A byte takes an int32's low bits."""
    start, stop = _lanes_inside(array, _signed(index))
    operations.store_some(_destination(array) + index, x, start, stop)
