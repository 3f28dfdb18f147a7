"""Turns several matrices that share one input into steps: which panels meet, and in what chunks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simdrt.codegen.structs import LANES, address_of
from simdrt.formats.matrix import Matrix
from simdrt.kernels import tuning
from simdrt.kernels.buffers import Activations, Span
from simdrt.kernels.epilogues import Epilogue
from simdrt.kernels.launch import Launch
from simdrt.kernels.matmul import NOWHERE, MatmulArgs, Panel, Sink, matmul
from simdrt.kernels.prepare import Norm, Prepared, in_place, prepare_task, prepared_buffer
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.plan import Step, Task


@dataclass(frozen=True)
class Product:
    """out = epilogue(out, matrix @ x + bias). A SwiGLU product comes right after its gate."""

    matrix: Matrix
    out: Activations
    bias: np.ndarray | None = None  # from `padded_vector`
    epilogue: Epilogue = Epilogue.STORE


def projection_steps(
    launch: Launch,
    name: str,
    x: Activations,
    norm: Norm | None,
    products: Sequence[Product],
    span: Span,
) -> list[Step]:
    """One step for all the products, whatever their formats, after one to prepare many rows."""
    inputs, preparation = {}, []
    for form in dict.fromkeys(product.matrix.format.input for product in products):
        if form.is_quantized or norm:
            inputs[form] = prepared_buffer(launch, form, int(x.width))
            preparation.append(prepare_task(launch, x, norm, form, inputs[form], span))
        else:
            inputs[form] = in_place(x)
    tasks = [
        _matmul_task(
            launch, inputs[format.input], [p for p in products if p.matrix.format is format], span
        )
        for format in dict.fromkeys(product.matrix.format for product in products)
    ]
    if launch.is_matvec or not preparation:
        return [Step(name, tasks, setup=preparation)]
    return [Step(f"prepare {name}", preparation), Step(name, tasks)]


def _matmul_task(launch: Launch, x: Prepared, products: Sequence[Product], span: Span) -> Task:
    """For products of one format."""
    first = products[0].matrix
    assert first.format.n_parts == 1 or first.format.fits(first.n_columns), "inputs are too short"
    tile = tuning.matmul_tile(launch, first.format, len(products))
    bundles = _bundles(products, tile.n)
    sinks = [
        (address_of(p.out), 0 if p.bias is None else address_of(p.bias), p.epilogue)
        for p in products
    ]
    args = MatmulArgs(
        panels=bundles,
        n_bundles=len(bundles),
        bundle_size=bundles.shape[1],
        n_blocks=first.n_blocks,
        sinks=np.array(sinks, Sink.dtype),
        x=x,
        span=span,
        rows_per_pass=tuning.rows_per_pass(first.format, int(x.row_stride), tile.t),
    )
    if tile.expands:
        args.thread_stride = n_bytes = tile.n * first.format.expanded().panel_bytes(first.n_columns)
        args.scratch = launch.scratch("expanded", launch.n_threads * n_bytes)
    args.referents["products"] = products  # the tables hold only their addresses
    weight_bytes = sum(product.matrix.panels.nbytes for product in products)
    n_chunks = min(tuning.matmul_chunks(launch, weight_bytes), len(bundles))
    return Task(Kernel(matmul, (first.format.name, *tile)), args, n_chunks)


def _bundles(products: Sequence[Product], n: int) -> np.ndarray:
    """Every panel, in rows that hold whole tiles of n.

    The matrices are laid end to end and cut into equal streams, and a bundle takes the next panel
    of each stream. So every place in a tile walks straight through memory, whatever the sizes.
    With SwiGLU, a stream's items are pairs: a gate's panel, then the one that it gates.

        Q, K and V, n = 3     one matrix, n = 2     gate and up, n = 4
        | q0 k0 v0 |          | w0 w3 |             | g0 u0 g2 u2 |
        | q1 k1 v1 |          | w1 w4 |             | g1 u1 g3 u3 |
        | q2 k2 v2 |          | w2 -- |
    """
    panels = [_panels(product.matrix, sink) for sink, product in enumerate(products)]
    is_gated = products[-1].epilogue is Epilogue.SWIGLU
    items = np.stack(panels, axis=1) if is_gated else np.concatenate(panels)[:, np.newaxis]
    bundle_size = math.lcm(n, items.shape[1])
    n_streams = bundle_size // items.shape[1]
    filler = np.repeat(items[-1:], -len(items) % n_streams, axis=0)
    filler["sink"] = NOWHERE
    streams = np.concatenate([items, filler]).reshape(n_streams, -1, items.shape[1])
    return np.ascontiguousarray(streams.swapaxes(0, 1).reshape(-1, bundle_size))


def _panels(matrix: Matrix, sink: int) -> np.ndarray:
    n_panels, panel_bytes = matrix.panels.shape
    index, table = np.arange(n_panels), np.empty(n_panels, Panel.dtype)
    table["weights"] = address_of(matrix.panels) + index * panel_bytes
    table["sink"], table["first_output"] = sink, index * LANES
    return table
