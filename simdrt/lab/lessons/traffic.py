"""The bytes that a task reads and writes, each counted once, whether or not a cache has them."""

from simdrt.formats.inputs import INPUT_FORMS
from simdrt.kernels.attention import AttentionArgs
from simdrt.kernels.batch import Heads
from simdrt.kernels.embed import EmbedArgs
from simdrt.kernels.epilogues import CombineArgs, Epilogue
from simdrt.kernels.matmul import MatmulArgs
from simdrt.kernels.prepare import PrepareArgs
from simdrt.kernels.rope import HeadArgs
from simdrt.runtime.plan import Task

FLOAT = 4


def bytes_moved(task: Task, heads: Heads, n_positions: int) -> int:
    """In the pass that has just run, and left `n_positions` in the cache."""
    parts = task.args.referents
    if not (n_rows := int(parts["span"].stop - parts["span"].start)):
        return 0
    kv_size, cached = 2 * heads.n_kv_heads * heads.head_dim, heads.element.dtype.itemsize
    new_keys_and_values = n_rows * kv_size * (FLOAT + cached)
    match task.args:
        case MatmulArgs():
            first = parts["products"][0].matrix
            n_bytes = n_rows * first.format.input.row_bytes(first.n_columns)
            for product in parts["products"]:
                n_visits = 1 if product.epilogue is Epilogue.STORE else 2
                n_bytes += product.matrix.panels.nbytes
                n_bytes += n_visits * n_rows * product.matrix.n_rows * FLOAT
            return int(n_bytes)
        case PrepareArgs():
            width, form = int(parts["x"].width), INPUT_FORMS[str(task.kernel.constants[0])]
            return n_rows * (width * FLOAT + form.row_bytes(width))
        case CombineArgs():
            return n_rows * 3 * int(parts["out"].width) * FLOAT
        case EmbedArgs():
            return n_rows * (parts["table"][0].nbytes + int(parts["out"].width) * FLOAT)
        case HeadArgs():
            return new_keys_and_values
        case AttentionArgs():
            n_seen = min(n_positions, n_rows - 1 + (heads.window or n_positions))
            n_bytes = (
                n_rows * 2 * heads.n_heads * heads.head_dim * FLOAT + n_seen * kv_size * cached
            )
            with_rope = task.kernel.constants[-1] is True
            return n_bytes + with_rope * new_keys_and_values
    raise AssertionError(f"no count for {task.kernel}")
