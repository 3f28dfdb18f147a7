"""Checks a plug-in's format against its plain definition, before any weights depend on it.

Multiplying is built from the same readers as unpacking is, so a format that unpacks a tile of
panels rightly, and keeps its levels within its bits, multiplies rightly too.
"""

import functools
from dataclasses import replace

import numpy as np

from simdrt import registry, simd
from simdrt.codegen.structs import address_of
from simdrt.codegen.targets import Target, choose_target
from simdrt.errors import SimdrtError
from simdrt.formats import FORMATS
from simdrt.formats.arithmetic import unpack
from simdrt.formats.format import Format
from simdrt.formats.inputs import NARROW_LEVEL
from simdrt.formats.matrix import Matrix, fill_from_ggml, row_block, to_ggml
from simdrt.kernels.embed import unpack_rows
from simdrt.kernels.packing import pack_kernel, pack_rows
from simdrt.runtime import linker
from simdrt.simd import BYTE, F32, WIDTH, Pointer, Struct, Tile, inline, pointer

N_ROWS, N_BLOCKS = 2 * WIDTH, 4
MARGIN = 2**16  # bytes on each side of the blocks, so that a stray write is seen and harms nothing
MAX_ROUNDING = 0.9  # of the weights' size. One bit loses 0.6, and all zeros would lose 1


@functools.cache
def check_format(format: Format) -> None:
    if format is not FORMATS.find_built_in(format.name):
        with registry.blaming(f"the format {format.name}"):
            _check(format)


def _check(format: Format) -> None:
    rng, target = np.random.default_rng(0), choose_target()
    plain = replace(format, is_coarse=False, is_narrow=False, is_by_row=False)
    levels = replace(plain, scale=constant[1.0], minimum=constant[0.0], bits=7)
    kernels = [read_panels[each] for each in ([format, levels] if format.word else [format])]
    kernels += [pack_kernel(format, np.dtype(np.float32))] if format.pack else []
    linker.load_kernels(kernels, target)

    width = N_BLOCKS * format.padded_columns
    memory = np.full(format.matrix_bytes(N_ROWS, width) + 2 * MARGIN, 0x55, np.uint8)
    matrix = Matrix.inside(memory[MARGIN:], format, N_ROWS, width)
    weights = rng.standard_normal((N_ROWS, width), np.float32)
    weights[-1] = 0
    if format.pack:
        pack_rows(matrix, 0, weights, target)
        first, matrix.panels[:] = matrix.panels.copy(), 0xAA
        pack_rows(matrix, 0, weights, target)
        if (np.delete(memory, slice(MARGIN, -MARGIN)) != 0x55).any():
            raise SimdrtError("`pack` writes outside its block")
        if not np.array_equal(first, matrix.panels):
            raise SimdrtError("`pack` must write every field of its block, and read none first")
        rows = to_ggml(matrix)
    else:
        rows = _random_rows(format, width, rng)
        fill_from_ggml(matrix, 0, rows)

    expected, actual = dequantized(format, rows), _read(matrix, target)
    if len(wrong := np.argwhere(~np.isclose(actual, expected, 1e-5, 1e-6, equal_nan=True))):
        at = row, column = tuple(wrong[0])
        raise SimdrtError(
            f"its readers give {actual[at]:g} for column {column % format.columns} of a block, in "
            f"row {row}, and its definition gives {expected[at]:g}"
        )
    if format.word:
        found = _read(replace(matrix, format=levels), target)
        if (largest := found.max()) >= 2**format.bits:
            raise SimdrtError(f"`word` gives a level of {largest:g}, past its {format.bits} bits")
        if format.is_narrow and (size := abs(found - 64).max()) > NARROW_LEVEL:
            raise SimdrtError(f"`word` gives a level {size:g} from 64, too far for `is_narrow`")
    if format.pack and not np.isfinite(actual).all():
        raise SimdrtError("`pack` gives weights that are not finite; a block may be all zeros")
    actual = unpack_rows(matrix, 0, N_ROWS, target) if format.is_by_row else actual
    lost = np.linalg.norm(actual - weights) / np.linalg.norm(weights) if format.pack else 0
    if lost > MAX_ROUNDING:
        raise SimdrtError(f"what `pack` stores reads back {lost:.0%} away from the weights")


class ReadArgs(Struct):
    panels = pointer(BYTE)
    out = pointer(F32)


@simd.kernel
def read_panels(args: ReadArgs, *, format: Format) -> None:
    """Two at once, as a matmul does, into floats[panel][column][16]."""
    width = N_BLOCKS * format.padded_columns
    blocks = simd.along_n(simd.cast(args.panels, format.block), 2, width // format.columns)
    for part in range(width // format.input.columns):
        out = simd.along_n(args.out, 2, width * WIDTH) + part * format.input.columns * WIDTH
        unpack[format](blocks + part // format.n_parts, part % format.n_parts, out)


def _read(matrix: Matrix, target: Target) -> np.ndarray:
    out = np.full((2, matrix.n_columns, WIDTH), np.nan, np.float32)
    args = ReadArgs(panels=matrix.panels, out=out)
    linker.entry_point(read_panels[matrix.format], target)(address_of(args))
    return out.swapaxes(1, 2).reshape(N_ROWS, -1)


@inline
def constant(block: Pointer, part: int, *, value: float) -> Tile:
    return simd.splat(value)


def _random_rows(format: Format, width: int, rng: "np.random.Generator") -> np.ndarray:
    """Any bits, but for floats of a usual size."""
    rows = rng.integers(256, size=(N_ROWS, format.row_bytes(width)), dtype=np.uint8)
    blocks = rows.view(row_block(format))
    for field in (blocks[name] for name in format.block.fields):
        if field.dtype.kind == "f":
            field[:] = rng.uniform(-1, 1, field.shape)
    return rows


@np.errstate(all="ignore")
def dequantized(format: Format, rows: np.ndarray) -> np.ndarray:
    """A file's rows of blocks, by the format's plain definition."""
    rows = np.ascontiguousarray(rows)
    if format.dequantize:
        records = rows.view(row_block(format)).ravel()
        values, shape = np.asarray(format.dequantize(records)), (len(records), format.columns)
        if values.shape != shape:
            raise SimdrtError(f"`dequantize` must give the shape {shape}, not {values.shape}")
        return values.reshape(len(rows), -1)
    if format.ggml_type is None:
        raise SimdrtError("it needs `dequantize`, its definition in NumPy, to be checked against")
    import gguf

    return gguf.dequantize(rows, gguf.GGMLQuantizationType(format.ggml_type))
