"""What a forward pass is written in. Each operation knows the steps that carry it out."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from simdrt.formats.matrix import Matrix
from simdrt.kernels.attention import attention_task
from simdrt.kernels.batch import Heads
from simdrt.kernels.buffers import Activations, Span
from simdrt.kernels.embed import embed_task
from simdrt.kernels.epilogues import Epilogue, combine_task
from simdrt.kernels.launch import Launch
from simdrt.kernels.prepare import Norm, norm_task
from simdrt.kernels.projection import Product, projection_steps
from simdrt.kernels.rope import HeadArgs, rope_task
from simdrt.runtime.plan import Step


class Operation(Protocol):
    def steps(self, launch: Launch) -> list[Step]: ...


@dataclass(frozen=True)
class Embed:
    span: Span
    table: Matrix
    rows: np.ndarray
    out: Activations

    def steps(self, launch: Launch) -> list[Step]:
        return [Step("embed", [embed_task(launch, self.table, self.rows, self.out, self.span)])]


@dataclass(frozen=True)
class Normalize:
    span: Span
    x: Activations
    norm: Norm
    out: Activations

    def steps(self, launch: Launch) -> list[Step]:
        return [Step("norm", [norm_task(launch, self.x, self.norm, self.out, self.span)])]


@dataclass(frozen=True)
class Project:
    """Multiplies x, normalised first if there is a norm, by each of the products' matrices."""

    span: Span
    x: Activations
    names: tuple[str, ...]
    products: tuple[Product, ...]
    norm: Norm | None = None

    def steps(self, launch: Launch) -> list[Step]:
        name = " + ".join(("norm", *self.names) if self.norm else self.names)
        return projection_steps(launch, name, self.x, self.norm, self.products, self.span)


@dataclass(frozen=True)
class Combine:
    """out = epilogue(out, new)"""

    span: Span
    epilogue: Epilogue
    new: Activations
    out: Activations

    def steps(self, launch: Launch) -> list[Step]:
        task = combine_task(launch, self.epilogue, self.new, self.out, self.span)
        return [Step(self.epilogue.name.lower(), [task])]


@dataclass(frozen=True)
class Rope:
    """Rotates the keys, and stores them and the values in the cache."""

    heads: Heads
    args: HeadArgs

    def steps(self, launch: Launch) -> list[Step]:
        return [Step("rope", [rope_task(launch, self.heads, self.args)])]


@dataclass(frozen=True)
class Attend:
    span: Span
    heads: Heads
    args: HeadArgs
    out: Activations
    with_rope: bool = False

    def steps(self, launch: Launch) -> list[Step]:
        task = attention_task(launch, self.heads, self.args, self.out, self.span, self.with_rope)
        return [Step("rope + attention" if self.with_rope else "attention", [task])]
