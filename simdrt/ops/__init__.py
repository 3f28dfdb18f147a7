"""The model's kernels, on NumPy arrays."""

from simdrt.ops.packed import Packed, pack
from simdrt.ops.products import fused_matvec, linear
from simdrt.ops.scatter import scatter_nd

__all__ = ["Packed", "fused_matvec", "linear", "pack", "scatter_nd"]
