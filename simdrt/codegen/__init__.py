"""The SIMD layer: a vector type for Numba, its operations, and the CPUs they compile for.

`targets`, `structs`, `jit` and `simd` import no Numba, so neither does a module that only
defines kernels. Numba arrives when a kernel is compiled.
"""
