"""Fusion, as rewrites of the forward pass. Each can be turned off, and none changes a bit.

A rule looks at two neighbouring operations, and returns one that does the work of both or None.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial

from simdrt.kernels.epilogues import Epilogue
from simdrt.kernels.launch import Launch
from simdrt.transformer.operations import Attend, Combine, Normalize, Operation, Project, Rope

Rule = Callable[[Operation, Operation], Operation | None]


def share_input(names: Collection[str], first: Operation, second: Operation) -> Operation | None:
    """Matrices with one input become one step, which prepares that input once."""
    if not (isinstance(first, Project) and isinstance(second, Project)):
        return None
    if first.x is not second.x or not all(name in names for name in first.names + second.names):
        return None
    return replace(
        first, names=first.names + second.names, products=first.products + second.products
    )


def absorb_epilogue(epilogue: Epilogue, first: Operation, second: Operation) -> Operation | None:
    """A matrix's sums meet the old values as they leave the tile, and need no buffer or step."""
    if not (isinstance(first, Project) and isinstance(second, Combine)):
        return None
    *others, last = first.products
    if second.epilogue is not epilogue or second.new is not last.out:
        return None
    if any(other.matrix.format is not last.matrix.format for other in others):
        return None  # the gate would be in another task's chunks, and might not be ready
    products = (*others, replace(last, out=second.out, epilogue=epilogue))
    return replace(first, names=(*first.names, epilogue.name.lower()), products=products)


def absorb_rope(first: Operation, second: Operation) -> Operation | None:
    """The thread that reads a KV head's last page stores the new key and value there first."""
    if isinstance(first, Rope) and isinstance(second, Attend):
        return replace(second, with_rope=True)
    return None


def absorb_norms(operations: list[Operation]) -> list[Operation]:
    """A norm becomes part of preparing the input, in every projection that reads its result."""
    fused: list[Operation] = []
    latest = None
    for operation in operations:
        if isinstance(operation, Normalize):
            latest = operation
        elif latest and isinstance(operation, Project) and operation.x is latest.out:
            fused.append(replace(operation, x=latest.x, norm=latest.norm))
        else:
            fused.append(operation)
    return fused


def merge_neighbours(rule: Rule, operations: list[Operation]) -> list[Operation]:
    fused = operations[:1]
    for operation in operations[1:]:
        if both := rule(fused[-1], operation):
            fused[-1] = both
        else:
            fused.append(operation)
    return fused


FUSIONS: dict[str, Callable[[list[Operation]], list[Operation]]] = {
    "qkv": partial(merge_neighbours, partial(share_input, ("q", "k", "v"))),
    "gate_up": partial(merge_neighbours, partial(share_input, ("gate", "up"))),
    "swiglu": partial(merge_neighbours, partial(absorb_epilogue, Epilogue.SWIGLU)),
    "residual": partial(merge_neighbours, partial(absorb_epilogue, Epilogue.RESIDUAL)),
    "norm": absorb_norms,
    "rope": partial(merge_neighbours, absorb_rope),
}


def fuse(
    operations: Iterable[Operation], launch: Launch, turned_off: Collection[str]
) -> list[Operation]:
    fused = list(operations)
    for name, rewrite in FUSIONS.items():
        # With many rows, each attends to the keys of those before it: RoPE must be a step earlier.
        if name not in turned_off and (launch.is_matvec or name != "rope"):
            fused = rewrite(fused)
    return fused


def fusion_names(names: str | Iterable[str] | None) -> frozenset[str]:
    """Checks a user's choice: names, or one text of them with commas between, or "all"."""
    chosen = (
        {name.strip() for name in names.split(",")} if isinstance(names, str) else set(names or ())
    )
    if unknown := chosen - {*FUSIONS, "all", ""}:
        raise ValueError(
            f"unknown fusion {unknown.pop()!r}; choose from {', '.join(FUSIONS)} or all"
        )
    return frozenset(FUSIONS if "all" in chosen else chosen - {""})
