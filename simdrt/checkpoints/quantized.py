"""Matrices that a file keeps in several tensors: their levels, their scales, their zeros.

Each is read as rows of a format's blocks, with no weight changed. How its makers rounded the inputs
and the KV cache is left out: simdrt has ways of its own, which lose no more.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from simdrt.checkpoints.tensors import FLOAT8, FLOATS, AnyEntry, Entry
from simdrt.errors import SimdrtError
from simdrt.formats import FORMATS
from simdrt.formats.matrix import row_block
from simdrt.graph.tensors import Shape, Tensor
from simdrt.settings import require, typed

FOR_INPUTS = r"\.((input|output)_(scale|zero_point|global_scale)|(kv|[qkv])_(scale|zero_point))$"
FOR_INPUTS += r"|[._]activation_scale$|\.weight_shape$"
WIDTHS = 128, 64, 32  # of a block; the widest that fits repeats the fewest scales

Fields = dict[str, np.ndarray]  # of some rows' blocks, each shaped (rows, ...) in the blocks' order


class Scheme(NamedTuple):
    """What `quantization_config` says, and the tensors do not."""

    method: str
    tiles: frozenset[tuple[int, int]] = frozenset()  # the rows and columns that may share a scale
    zeros_lack: int = 0  # GPTQ's first format stores each less 1
    is_symmetric: bool = False
    needed: frozenset[str] = frozenset()  # parts that other folders' integers do without

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Scheme":
        method = typed(config, "quant_method", str, "modelopt" * ("quant_algo" in config))
        if method not in SCHEMES:
            raise SimdrtError(f"quant_method is {method!r:.60}; simdrt reads {', '.join(SCHEMES)}")
        return SCHEMES[method](config)

    def joined(self, entries: Mapping[str, Entry]) -> dict[str, AnyEntry]:
        """With one entry for each matrix, in place of its parts."""
        plain = {name: each for name, each in entries.items() if not re.search(FOR_INPUTS, name)}
        matrices: dict[str, AnyEntry] = {}
        for (ending, format), (join, parts) in LAYOUTS.items():
            for name in [n for n, e in plain.items() if e.format == format and n.endswith(ending)]:
                stem = name[: 1 - len(ending)]
                if others := {p: plain.pop(stem + p) for p in parts if stem + p in plain}:
                    usual = name if ending == "_blocks" else f"{stem}weight"
                    matrices[usual] = Parts(plain.pop(name), others, self, join)
        return plain | matrices


def _one_of(config: Mapping[str, Any], key: str, *choices: Any) -> Any:
    """The first is the default."""
    value = config.get(key)
    value = choices[0] if value is None else value.lower() if isinstance(value, str) else value
    if value not in choices:
        known = ", ".join(map(str, choices))
        raise SimdrtError(f"{key} is {value!r:.60}; simdrt reads {known}")
    return value


def _tiles(config: Mapping[str, Any], key: str = "group_size") -> frozenset[tuple[int, int]]:
    match config.get(key):
        case None | -1:
            return frozenset()
        case int(width) if width > 0:
            return frozenset({(1, width)})
        case [int(height), int(width)] if min(height, width) > 0:
            return frozenset({(height, width)})
    raise SimdrtError(f"{key} cannot be {config[key]!r:.60}")


def _gptq_scheme(config: Mapping[str, Any]) -> Scheme:
    _one_of(config, "bits", 4, 8)
    _one_of(config, "pack_dtype", "int32")
    require(config, {"is_marlin_format": False, "rotation": None, "adapter": None})
    kinds = {_one_of(config, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
    exceptions = typed(config, "dynamic", dict, {})  # by patterns for matrices' names
    tiles = _tiles(config).union(*(_tiles(typed(exceptions, key, dict, {})) for key in exceptions))
    is_symmetric = typed(config, "sym", bool, True) and not exceptions
    is_shuffled = config.get("desc_act") and not (config.get("static_groups") or exceptions)
    needed = frozenset({"g_idx"} if is_shuffled and tiles else ())
    return Scheme("gptq", tiles, int("gptq_v2" not in kinds), is_symmetric, needed)


def _awq_scheme(config: Mapping[str, Any]) -> Scheme:
    _one_of(config, "bits", 4)
    for key in "version", "format":
        _one_of(config, key, "gemm")
    if str(config.get("backend")).lower() == "llm-awq":
        raise SimdrtError("backend is 'llm-awq', whose order of weights simdrt does not read")
    return Scheme("awq", _tiles(config))


def _fp8_scheme(config: Mapping[str, Any]) -> Scheme:
    _one_of(config, "fmt", "e4m3")
    return Scheme("fp8", _tiles(config, "weight_block_size"))


def _compressed_scheme(config: Mapping[str, Any]) -> Scheme:
    if config.get("transform_config"):
        raise SimdrtError("transform_config asks for rotations, which simdrt does not apply")
    _one_of(typed(config, "sparsity_config", dict, {}), "format", "dense")
    _one_of(config, "quantization_status", "compressed", "frozen")
    kinds = "pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack"
    formats = [f"{kind}-quantized" for kind in kinds]
    _one_of(config, "format", *formats, "mixed-precision")
    tiles, groups = frozenset[tuple[int, int]](), typed(config, "config_groups", dict, {})
    needs = list[set[str]]()
    for name in groups:
        _one_of(group := typed(groups, name, dict, {}), "format", *formats)
        weights = typed(group, "weights", dict, {})
        _one_of(weights, "type", "int", "float")
        _one_of(weights, "num_bits", 4, 8)
        tiles |= _tiles(weights) | _tiles(weights, "block_structure")
        is_needed = {
            "weight_zero_point": weights.get("symmetric") is False,
            "weight_g_idx": weights.get("actorder") in ("group", True),
        }
        needs += [set(filter(is_needed.get, is_needed))] if weights else []
    needed = frozenset(set.intersection(*needs) if needs else ())  # any matrix may be of any group
    return Scheme("compressed-tensors", tiles, needed=needed)


def _modelopt_scheme(config: Mapping[str, Any]) -> Scheme:
    kinds = "nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token"
    _one_of(config, "quant_algo", *kinds, "mixed_precision")
    for name in (layers := typed(config, "quantized_layers", dict, {})):
        _one_of(typed(layers, name, dict, {}), "quant_algo", *kinds)
    return Scheme("modelopt")


SCHEMES: dict[str, Callable[[Mapping[str, Any]], Scheme]] = {
    "gptq": _gptq_scheme,
    "awq": _awq_scheme,
    "fp8": _fp8_scheme,
    "compressed-tensors": _compressed_scheme,
    "modelopt": _modelopt_scheme,
    "mxfp4": lambda config: Scheme("mxfp4"),
}


@dataclass(frozen=True)
class Parts:
    """An entry for one matrix. `first` has its levels, and `others` are by their part's name."""

    first: Entry
    others: Mapping[str, Entry]
    scheme: Scheme
    join: Callable[["Parts", Shape], Tensor]

    @property
    def name(self) -> str:
        return self.first.name

    def tensor(self, shape: Shape) -> Tensor:
        if len(shape) != 2 and self.scheme.method not in ("mxfp4", "gguf"):
            raise SimdrtError(f"{self.name} is quantised, and is not one matrix")
        return self.join(self, shape)

    def __getitem__(self, part: str) -> Entry:
        if part not in self.others:
            raise SimdrtError(f"{self.name} has no {part} beside it")
        return self.others[part]

    def in_blocks(
        self, shape: Shape, format: str, fields: Callable[[int, int], Fields], **more: Any
    ) -> Tensor:
        def read(start: int, stop: int) -> np.ndarray:
            n_blocks = shape[-1] // FORMATS[format].columns
            blocks = np.empty((stop - start, n_blocks), row_block(FORMATS[format]))
            for name, values in fields(start, stop).items():
                blocks[name] = values.reshape(*blocks.shape, -1)
            return blocks.view(np.uint8)

        return Tensor(self.name, shape, format, np.dtype(np.uint8), read, **more)

    def width(self, n_columns: int, widths: tuple[int, ...], groups: np.ndarray | None) -> int:
        """Of the blocks, each of which must lie within one of the columns' sorted `groups`."""
        edges = [] if groups is None else (np.flatnonzero(np.diff(groups)) + 1).tolist()
        common = math.gcd(n_columns, *edges)
        if not (fitting := [width for width in widths if common % width == 0]):
            raise SimdrtError(
                f"{self.name} has groups of {common} columns, not a multiple of {widths[-1]}"
            )
        return fitting[0]

    def tile(self, shape: Shape, grid: Shape) -> tuple[int, ...]:
        """The rows and columns that share each of a grid of scales."""
        tiles = {(min(h, shape[0]), min(w, shape[1])) for h, w in self.scheme.tiles}
        tiles |= {(1, shape[1]), (shape[0], shape[1])}
        found = [t for t in tiles if (-(-shape[0] // t[0]), -(-shape[1] // t[1])) == grid]
        if len(found) != 1:
            raise SimdrtError(
                f"{self.name} of shape {shape} has {grid} scales, which quantization_config does "
                "not account for"
            )
        return found[0]

    def groups(self, n_columns: int, n_groups: int, width: int) -> tuple[Any, Any]:
        """Each stored column's group, and the columns' order if they had to be sorted for that."""
        groups = np.arange(n_columns) // width
        if not (listed := self.others.get("g_idx") or self.others.get("weight_g_idx")):
            return groups, None
        given = listed.rows((n_columns,), "i32")(0, n_columns)
        if not listed.path or (given == -1).all():  # compressed-tensors' word for none
            return groups, None
        if given.min() < 0 or given.max() >= n_groups:
            raise SimdrtError(f"the weights are damaged: {listed.name} names no group")
        order = np.argsort(given, kind="stable")
        return given[order], order if (np.diff(given) < 0).any() else None


def _levels(words: np.ndarray, bits: int) -> np.ndarray:
    """A byte for each level along the last axis, lowest bits first."""
    stored = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return stored
    wide = stored.astype(np.uint16)
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def _paired(levels: np.ndarray, run: int) -> np.ndarray:
    """Words in which each `run` of four-bit levels shares its bytes with the next."""
    words = np.ascontiguousarray(levels).view(np.int32)
    out, n = np.empty((len(words), words.shape[1] // 2), np.int32), run // 4
    for i in range(n):
        out[:, i::n] = words[:, i :: 2 * n] | words[:, n + i :: 2 * n] << 4
    return out


def _bits(parts: Parts, n_columns: int, n_words: int) -> int:
    if n_words * 32 not in (4 * n_columns, 8 * n_columns):
        raise SimdrtError(
            f"{parts.name} has shape {parts.first.shape}, which is not {n_columns} columns of 4 or "
            "8 bits"
        )
    return n_words * 32 // n_columns


def _integers(
    parts: Parts,
    shape: Shape,
    bits: int,
    scale: Entry,
    grid: Shape,
    read: Callable[[int, int], tuple[np.ndarray, np.ndarray, Any]],
    has_zeros: bool,
    is_read_whole: bool = False,
) -> Tensor:
    """`read` gives some rows' unsigned levels, and the whole grid of scales and of zeros."""
    if missing := parts.scheme.needed - parts.others.keys():
        raise SimdrtError(
            f"{parts.name} has no {min(missing)}, which quantization_config calls for"
        )
    height, width = parts.tile(shape, grid)
    groups, order = parts.groups(shape[1], grid[1], width)
    columns = parts.width(shape[1], WIDTHS, groups)

    def fields(start: int, stop: int) -> Fields:
        levels, scales, zeros = read(start, stop)
        levels = np.ascontiguousarray(levels if order is None else levels.take(order, axis=1))
        at = np.ix_(np.arange(start, stop) // height, groups[::columns])
        words = _paired(levels, 4) if bits == 4 else levels.view(np.int32)
        return {"scales": scales[at], "words": words} | ({"zeros": zeros[at]} if has_zeros else {})

    format = f"int{bits}-{columns}-{scale.format}{'-zeros' * has_zeros}"
    return parts.in_blocks(shape, format, fields, order=order, is_read_whole=is_read_whole)


def _by_input(parts: Parts, shape: Shape) -> Tensor:
    """GPTQ and AWQ, which store a row for each input. GPTQ packs along those, and AWQ across."""
    (n_rows, n_columns), scheme, scale = shape, parts.scheme, parts["scales"]
    if scheme.method not in ("gptq", "awq"):  # nothing else says how its zeros are stored
        raise SimdrtError(f"{parts.name} is GPTQ's or AWQ's, but quant_method is {scheme.method}")
    is_awq, n_groups = scheme.method == "awq", max(1, math.prod(scale.shape[:1]))
    bits = 4 if is_awq else _bits(parts, n_columns, math.prod(parts.first.shape[:1]))
    across = n_rows * bits // 32
    if n_rows * bits % 32:
        raise SimdrtError(f"{parts.name} has {n_rows} outputs, which do not fill its words")
    stored = (n_columns, across) if is_awq else (n_columns * bits // 32, n_rows)
    read_words = parts.first.rows(stored, "i32")
    read_zeros = parts["qzeros"].rows((n_groups, across), "i32")
    read_scales = scale.rows((n_groups, n_rows), *FLOATS)
    has_zeros = bits == 4 or not scheme.is_symmetric  # which bytes are far quicker without

    def by_output(words: np.ndarray) -> np.ndarray:
        words, places = np.ascontiguousarray(words.T), range(32 // bits)
        out = np.empty((len(words), len(places), words.shape[1]), np.uint8)
        for i, place in enumerate((0, 4, 1, 5, 2, 6, 3, 7) if is_awq else places):
            out[:, i] = words >> place * bits & 2**bits - 1
        return out.reshape(n_rows, -1)

    def read(start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        words = read_words(0, stored[0])
        levels = by_output(words)[start:stop] if is_awq else _levels(words[:, start:stop].T, bits)
        zeros = by_output(read_zeros(0, n_groups)) + scheme.zeros_lack & 2**bits - 1
        if scheme.is_symmetric and scale.path:
            errors = zeros.astype(int) - 2 ** (bits - 1)
            # In the format that it does not name, every weight would be one level off.
            if (errors.any() and not has_zeros) or (abs(errors) == 1).all():
                raise SimdrtError(
                    f"quantization_config has sym, but {parts.name} has other zeros; its "
                    "checkpoint_format may be wrong"
                )
        return levels, read_scales(0, n_groups).T, zeros

    return _integers(parts, shape, bits, scale, (n_rows, n_groups), read, has_zeros, True)


def _grid(scale: Entry, *dtypes: str) -> tuple[Shape, Callable[[], np.ndarray]]:
    grid = (*scale.shape, 1, 1)[:2]
    if math.prod(grid) != math.prod(scale.shape) or not all(grid):
        raise SimdrtError(f"{scale.name} cannot have the shape {scale.shape}")
    read = scale.rows(scale.shape, *dtypes)
    return grid, lambda: read(0, grid[0]).reshape(grid)


def _compressed(parts: Parts, shape: Shape) -> Tensor:
    """Integers with a row for each output: signed bytes, or words of unsigned levels."""
    (n_rows, n_columns), is_packed = shape, parts.first.format == "i32"
    bits = _bits(parts, n_columns, math.prod(parts.first.shape[1:])) if is_packed else 8
    stored = (n_rows, n_columns * bits // 32) if is_packed else shape
    read_levels = parts.first.rows(stored, "i32", "i8")
    grid, scales = _grid(scale := parts["weight_scale"], *FLOATS)
    if zero := parts.others.get("weight_zero_point"):
        n_words = -(-grid[0] * bits // 32)
        stored_zeros = (n_words, grid[1]) if zero.format == "i32" else scale.shape
        read_zeros = zero.rows(stored_zeros, "i32", "i8")

    def zeros() -> np.ndarray | None:
        if not zero:
            return None
        if zero.format == "i32":
            return _levels(read_zeros(0, n_words).T, bits).T
        return read_zeros(0, grid[0]).reshape(grid).astype(int) + 2 ** (bits - 1)

    def read(start: int, stop: int) -> tuple[np.ndarray, np.ndarray, Any]:
        levels = _levels(read_levels(start, stop), bits)
        return levels if is_packed else levels ^ 0x80, scales(), zeros()

    return _integers(parts, shape, bits, scale, grid, read, zero is not None)


def _float8(parts: Parts, shape: Shape) -> Tensor:
    read_values = parts.first.rows(shape, FLOAT8)
    scale = parts.others.get("weight_scale_inv") or parts["weight_scale"]  # either multiplies
    grid, _ = _grid(scale, *FLOATS)
    scales, (height, width) = scale.tensor(scale.shape or (1,)), parts.tile(shape, grid)
    groups = np.arange(shape[1]) // width
    columns = parts.width(shape[1], WIDTHS, groups)

    def fields(start: int, stop: int) -> Fields:
        at = np.ix_(np.arange(start, stop) // height, groups[::columns])
        return {"scales": scales.as_float32().reshape(grid)[at], "values": read_values(start, stop)}

    return parts.in_blocks(shape, f"fp8-{columns}", fields)


def _with_factors(
    parts: Parts, shape: Shape, factor: Entry, verb: str, fields: Callable[[int, int], Fields]
) -> Tensor:
    """NVFP4, with a factor for the whole matrix or for each of a stack."""
    count, columns = math.prod(factor.shape), parts.width(shape[-1], (256, 128, 64), None)
    if count not in (1, math.prod(shape[:-2])):
        raise SimdrtError(f"{factor.name} has {count} numbers, for a tensor of shape {shape}")
    factors, n_rows = factor.tensor(factor.shape or (1,)), math.prod(shape[:-1])

    def all_fields(start: int, stop: int) -> Fields:
        each = factors.as_float32().ravel()[np.arange(start, stop) * count // n_rows]
        return fields(start, stop) | {"factors": each.repeat(shape[-1] // columns)}

    return parts.in_blocks(shape, f"nvfp4-{columns}-{verb}", all_fields)


def _float4(parts: Parts, shape: Shape) -> Tensor:
    """NVFP4, or MXFP4 if its scales are plain bytes. Both have neighbours in a byte."""
    *outer, n_columns = shape
    scale = parts.others.get("scales") or parts["weight_scale"]
    run = 16 if scale.format == "u8" else 8
    parts.width(n_columns, (2 * run,), None)
    n_scales = n_columns // (2 * run)
    read_scales = scale.rows((*outer, n_scales), FLOAT8, "u8")
    if parts.scheme.method == "mxfp4":
        read_words, step = parts.first.rows((*outer, n_scales, run), "u8"), n_scales
    else:
        read_words, step = parts.first.rows((*outer, n_columns // 2), "u8"), 1

    def fields(start: int, stop: int) -> Fields:
        levels = _levels(read_words(start * step, stop * step).reshape(stop - start, -1), 4)
        name = "exponents" if run == 16 else "scales"
        return {name: read_scales(start, stop), "words": _paired(levels, run)}

    if run == 16:
        return parts.in_blocks(shape, "mxfp4", fields)
    if parts.scheme.method == "modelopt":
        return _with_factors(parts, shape, parts["weight_scale_2"], "times", fields)
    return _with_factors(parts, shape, parts["weight_global_scale"], "over", fields)


def _scaled_blocks(parts: Parts, shape: Shape) -> Tensor:
    plain = parts.first.tensor(shape)

    def fields(start: int, stop: int) -> Fields:
        blocks = np.ascontiguousarray(plain.read(start, stop)).view(row_block(FORMATS["nvfp4"]))
        return {"scales": blocks["scales"], "words": blocks["words"]}

    return _with_factors(parts, shape, parts["scale"], "times", fields)


INTEGER_PARTS = "weight_scale", "weight_zero_point", "weight_g_idx"
FLOAT4_PARTS = "weight_scale", "weight_global_scale", "weight_scale_2"
# How the levels' name ends, and their type: what joins them, and the parts that may be beside them.
LAYOUTS: dict[tuple[str, str], tuple[Callable[[Parts, Shape], Tensor], tuple[str, ...]]] = {
    (".qweight", "i32"): (_by_input, ("scales", "qzeros", "g_idx")),
    (".weight_packed", "i32"): (_compressed, INTEGER_PARTS),
    (".weight", "i8"): (_compressed, INTEGER_PARTS),
    (".weight", FLOAT8): (_float8, ("weight_scale", "weight_scale_inv")),
    (".weight_packed", "u8"): (_float4, FLOAT4_PARTS),
    (".weight", "u8"): (_float4, FLOAT4_PARTS),
    ("_blocks", "u8"): (_float4, ("scales",)),
    (".weight", "nvfp4"): (_scaled_blocks, ("scale",)),  # in GGUF
}
