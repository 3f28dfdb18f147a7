"""A task's work: its arithmetic, and the bytes that it reads and writes, each counted once."""

import numpy as np

from simdrt.kernels.attention import AttentionArgs, merge_by_heads
from simdrt.kernels.buffers import Activations
from simdrt.kernels.embed import EmbedArgs
from simdrt.kernels.epilogues import CombineArgs, Epilogue
from simdrt.kernels.experts import DispatchArgs, MixArgs
from simdrt.kernels.matmul import MatmulArgs
from simdrt.kernels.pool import PoolArgs
from simdrt.kernels.prepare import PrepareArgs
from simdrt.kernels.recurrent import ConvolutionArgs, RecurrenceArgs
from simdrt.kernels.rope import HeadArgs
from simdrt.kernels.rows import PAGE, pages_for
from simdrt.runtime.plan import Task

FLOAT = 4


def bytes_moved(task: Task, n_positions: int) -> int:
    """In the pass that has just run, and left `n_positions` in the cache, of all its sequences."""
    args, parts = task.args, task.args.referents
    if isinstance(args, MatmulArgs):
        return _matmul_bytes(args)
    if not (n_rows := int(parts["span"].stop - parts["span"].start)):
        return 0
    if "job" in parts:  # a user's function
        _, *rest = parts["job"]
        if len(rest) == 1:  # attention, which is given copies of the keys and values
            return 0
        inputs, weights, outputs = rest
        n_bytes = n_rows * FLOAT * sum(width for _, width in inputs + outputs)
        return n_bytes + _array_bytes(weights)
    widths = sum(int(part.width) for part in parts.values() if isinstance(part, Activations))
    n_bytes = n_rows * widths * FLOAT
    match args:
        case PrepareArgs():
            form = task.kernel.constants["form"]
            return n_bytes + n_rows * form.row_bytes(int(parts["x"].width))
        case PoolArgs():
            sources = parts["sources"][:n_rows]
            n_read = int((sources["stop"] - sources["start"]).sum())
            return (n_read + n_rows) * int(parts["x"].width) * FLOAT
        case CombineArgs():
            return 3 * n_bytes
        case EmbedArgs():
            return n_bytes + n_rows * parts["table"][0].nbytes
        case DispatchArgs():
            return n_rows * int(args.n_bytes * (1 + parts["routes"].n_chosen))
        case MixArgs():
            return n_bytes // 2 * int(1 + parts["routes"].n_chosen)
        case ConvolutionArgs():
            return n_bytes + 3 * parts["taps"].nbytes  # and a state of that size, both ways
        case RecurrenceArgs():
            return n_bytes + int(2 * args.n_value_heads * args.key_dim * args.value_dim * FLOAT)
        case AttentionArgs() if task.kernel.generic is merge_by_heads:
            return n_bytes * (1 + pages_for(min(n_positions, int(parts["heads"].window))))
        case HeadArgs() | AttentionArgs():
            heads = parts.get("heads", args)
            kv_size = int(2 * heads.n_kv_heads * heads.head_dim)
            cached = int(heads.n_kv_heads * heads.head_bytes) // PAGE
            stored = n_rows * (kv_size * FLOAT + cached) if "k" in heads.referents else 0
            if heads is args:
                return stored
            return 2 * n_bytes + min(n_positions, n_rows - 1 + int(heads.window)) * cached + stored
    return n_bytes


def _matmul_bytes(args: MatmulArgs) -> int:
    products, heights = args.referents["products"], _heights(args)
    first = products[0].matrix
    n_bytes = heights.sum() * first.format.input.row_bytes(first.n_columns)
    for product in products:
        n_visits = 1 if product.epilogue is Epilogue.STORE else 2
        n_bytes += (heights > 0).sum() * product.matrix.panels.nbytes
        n_bytes += n_visits * heights.sum() * product.matrix.n_rows * FLOAT
    return int(n_bytes)


def _array_bytes(value: object) -> int:
    if isinstance(value, tuple):
        return sum(map(_array_bytes, value))
    return value.nbytes if isinstance(value, np.ndarray) else 0


def flops_of(task: Task, n_positions: int) -> int:
    """Of matrices and of attention, as `bytes_moved` counts. A multiply and an add are two."""
    args, parts = task.args, task.args.referents
    if isinstance(args, MatmulArgs):
        n_weights = sum(each.matrix.n_rows * each.matrix.n_columns for each in parts["products"])
        return 2 * int(_heights(args).sum()) * n_weights
    if not isinstance(args, AttentionArgs) or task.kernel.generic is merge_by_heads:
        return 0
    heads, span = parts["heads"], parts["span"]
    rows = heads.referents["rows"][span.start : span.stop]
    n_seen = [n_positions] if len(rows) == 1 else rows["position"] + 1 + rows["n_ahead"]
    n_pairs = np.minimum(n_seen, heads.window).sum()
    return int(4 * n_pairs * heads.n_kv_heads * heads.group * heads.head_dim)  # scores and values


def _heights(args: MatmulArgs) -> np.ndarray:
    """Its input rows: one span, or one for each expert."""
    table = getattr(args.referents["spans"], "record", args.referents["spans"])
    return table["stop"] - table["start"]
