"""Fusions: each is a named pattern in the forward pass, and its replacement.

They match on data flow: who writes a value, and who reads it. So a family gets them without
asking, and its unfused pass is their test. Each can be turned off, and ours change no bit.
"""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from simdrt.checks import number
from simdrt.formats.format import Format
from simdrt.graph.operations import Attend, Combine, Node, Normalize, Output, Project, Store, Values
from simdrt.graph.values import Value
from simdrt.kernels.epilogues import Epilogue
from simdrt.registry import Registry, blaming
from simdrt.spelling import did_you_mean

logger = logging.getLogger(__name__)

KINDS = {
    "norm": Normalize,
    "matmul": Project,
    "epilogue": Combine,
    "rope": Store,
    "attention": Attend,
}


class Fusion(NamedTuple):
    """pattern: steps that each read a result of the one before, by their kinds or their names.
    replace: `replace(flow, *steps)` gives one step that writes what the last of them did, or None
        to leave them. The others go, unless something else still reads their results.
    tolerance: the error that it may add to a value, as a share of that value's size.
    """

    name: str
    pattern: tuple[str, ...]
    replace: Callable[..., Any]
    tolerance: float = 0.0


class Flow:
    """A pass that is being rewritten. A replacement may ask for `writer` and `readers`."""

    def __init__(self, nodes: Iterable[Node], formats: Mapping[str, Format]) -> None:
        self.formats, self._at = formats, list[Any](nodes)  # None where a node has gone
        self._ends: dict[int, tuple[Values, Values]] = {}  # each one's reads and writes
        self._writer, self._readers = dict[Value, int](), defaultdict[Value, set[int]](set)
        for place, node in enumerate(self._at):
            self._put(place, node)

    @property
    def nodes(self) -> list[Node]:
        return [node for node in self._at if node]

    def writer(self, value: Value) -> Any:
        return self._at[self._writer[value]]

    def readers(self, value: Value) -> list[Any]:
        """In the pass's order."""
        return [self._at[place] for place in sorted(self._readers[value])]

    def rewrite(self, fusion: Fusion) -> None:
        """Wherever the pattern ends, in the pass's order."""
        if not (ours := fusion in BUILT_IN):
            _notice_unknown_steps(fusion, frozenset(node.name for node in self.nodes))
        with contextlib.nullcontext() if ours else blaming(f"the fusion {fusion.name}"):
            for end in self._named(fusion.pattern[-1], range(len(self._at))):
                for chain in self._chains(fusion.pattern[:-1], [end]):
                    new = fusion.replace(self, *[self._at[place] for place in chain])
                    if new is not None and self._replace(chain, new):
                        break

    def _named(self, word: str, places: Iterable[int]) -> Iterator[int]:
        if kind := KINDS.get(word):
            return (place for place in places if type(self._at[place]) is kind)
        return (place for place in places if self._at[place] and self._at[place].name == word)

    def _chains(self, words: tuple[str, ...], later: list[int]) -> Iterator[list[int]]:
        if not words:
            yield later
            return
        writers = dict.fromkeys(self._writer[value] for value in self._ends[later[0]][0])
        for place in self._named(words[-1], writers):
            yield from self._chains(words[:-1], [place, *later])

    def _replace(self, chain: list[int], new: Any) -> bool:
        """Unless it would come before one of its inputs, or after a reader of its results."""
        if not isinstance(new, Node):
            raise TypeError(f"its replacement must be a step or None, not {new!r:.60}")
        reads, writes = {*new.reads}, {*new.writes}
        if not writes.issuperset(self._ends[chain[-1]][1]):
            raise ValueError("its replacement must write what the pattern's last step does")
        if not self._writer.keys() >= reads | writes:
            raise ValueError("its replacement may use only the values that the pass has")
        gone = {self._writer[value] for value in writes}
        # A matmul takes work in, and stays where it is.
        matmuls = [*self._named("matmul", gone.union(chain))] if type(new) is Project else []
        gone.add(place := min(matmuls, default=max(gone)))
        if any(self._writer[v] > place or self._writer[v] in gone for v in reads - writes):
            return False
        for value in (value for each in gone for value in self._ends[each][1]):
            if any(at < place or value not in writes for at in self._readers[value] - gone):
                return False
        for each in gone:
            self._remove(each)
        self._put(place, new)
        for each in reversed(chain):
            if each not in gone and not any(self._readers[v] for v in self._ends[each][1]):
                self._remove(each)
        return True

    def _put(self, place: int, node: Node) -> None:
        self._at[place], self._ends[place] = node, (reads := node.reads, writes := node.writes)
        for value in reads:
            self._readers[value].add(place)
        for value in writes:
            self._writer[value] = place

    def _remove(self, place: int) -> None:
        self._at[place], (reads, writes) = None, self._ends.pop(place)
        for value in reads:
            self._readers[value].discard(place)
        for value in writes:
            del self._writer[value]


@functools.cache
def _notice_unknown_steps(fusion: Fusion, names: frozenset[str]) -> None:
    """Once. A built-in epilogue's name is no slip, though this model has no use for it."""
    known = {*names, *KINDS, *(name.lower() for name in vars(Epilogue) if name.isupper())}
    for word in sorted({*fusion.pattern} - known):
        advice = did_you_mean(word, known)
        logger.warning("the fusion %s finds no step %r in this model%s", fusion.name, word, advice)


def consumer_of(flow: Flow, matmul: Project) -> str:
    """What its result feeds: attention, a gate with its input on both sides, or another."""
    for reader in flow.readers(result := matmul.writes[0]):
        after_norm = flow.readers(reader.out) if isinstance(reader, Normalize) else []
        if any(isinstance(each, Store | Attend) for each in (reader, *after_norm)):
            return "qkv"
        if isinstance(reader, Project) and reader.outputs[0].bias is result:
            return consumer_of(flow, reader)  # which only adds to it
        if isinstance(reader, Combine) and reader.is_gate:
            sources = map(flow.writer, reader.reads)
            if all(isinstance(each, Project) and each.x is matmul.x for each in sources):
                return "gate_up"
    return "other"


def share_input(guests: str, hosts: Collection[str], flow: Flow, matmul: Project) -> Project | None:
    """Matrices with one input become one step, which prepares that input once."""
    for host in flow.readers(matmul.x):
        if host is matmul:
            break
        is_alike = isinstance(host, Project) and host.x is matmul.x and host.norm == matmul.norm
        if is_alike and host.choices is matmul.choices and consumer_of(flow, host) in hosts:
            is_guest = consumer_of(flow, matmul) == guests
            return host._replace(outputs=host.outputs + matmul.outputs) if is_guest else None
    return None


EPILOGUE_FUSIONS = {
    Epilogue.SWIGLU: "swiglu",
    Epilogue.RESIDUAL: "residual",
    Epilogue.GELU: "gelu",
    Epilogue.EXACT_GELU: "gelu",
}


def absorb_epilogue(name: str, flow: Flow, matmul: Project, then: Combine) -> Project | None:
    """A matrix's sums are combined as they leave the tile, and need no buffer or step."""
    if EPILOGUE_FUSIONS.get(then.epilogue, "epilogue") != name or then.bias:
        return None
    if all(each.value is not then.new for each in matmul.outputs):  # it has an epilogue already
        return None
    if then.other in matmul.writes:
        # Within a step, a gate is ready only if its panels are paired with these, in one task.
        formats = {flow.formats[each.matrix] for each in matmul.outputs}
        if matmul.writes != (then.other, then.new) or len(formats) > 1:
            return None
    outputs = (out._replace(then=then) if out.value is then.new else out for out in matmul.outputs)
    return matmul._replace(outputs=tuple(outputs))


def absorb_norm(flow: Flow, norm: Normalize, matmul: Project) -> Project | None:
    """A norm becomes part of preparing the input, if it is read only as matmuls' input."""
    if all(_only_multiplies(each, norm.out) for each in flow.readers(norm.out)):
        return matmul._replace(x=norm.x, norm=norm.norm)
    return None


def _only_multiplies(reader: Node, x: Value) -> bool:
    return isinstance(reader, Project) and not reader.norm and x not in reader.reads[1:]


def absorb_post_norm(flow: Flow, norm: Normalize, matmul: Project) -> Project | None:
    """A LayerNorm that a residual reads too. Preparing the input also writes it down for that."""
    if not (norm.bias and len(flow.readers(norm.out)) > 1 and _only_multiplies(matmul, norm.out)):
        return None
    # Floats are multiplied where the norm leaves them, which takes no preparing.
    if all(flow.formats[each.matrix].is_quantized for each in matmul.outputs):
        return matmul._replace(x=norm.x, norm=norm.norm, normed=norm.out)
    return None


def absorb_rope(flow: Flow, rope: Store, attention: Attend) -> Attend | None:
    """The thread that reads a KV head's last page stores the new key and value there first."""
    return None if attention.function else attention._replace(store=rope)


BIAS = Fusion("bias", (), lambda flow: None)  # which a pass is written with
BUILT_IN = (
    Fusion("qkv", ("matmul",), partial(share_input, "qkv", ["qkv"])),
    Fusion("gate_up", ("matmul",), partial(share_input, "gate_up", ["gate_up"])),
    Fusion("shared_input", ("matmul",), partial(share_input, "other", ["qkv", "other"])),
    *(
        Fusion(name, ("matmul", "epilogue"), partial(absorb_epilogue, name))
        for name in ("swiglu", "residual", "gelu", "epilogue")
    ),
    Fusion("norm", ("norm", "matmul"), absorb_norm),
    Fusion("post_norm", ("norm", "matmul"), absorb_post_norm),
    Fusion("rope", ("rope", "attention"), absorb_rope),
    BIAS,
)


def _names(fusion: Fusion) -> list[str]:
    """Refuses what could never be turned on, or off."""
    if fusion is not BIAS:
        words = fusion.pattern if isinstance(fusion.pattern, tuple) else ()
        if not (words and all(isinstance(word, str) for word in words)):
            raise TypeError(f"the fusion {fusion.name} needs a tuple of steps' names for a pattern")
        if fusion.name == "all":
            raise ValueError("'all' cannot name a fusion, since it stands for every one")
        number(f"the tolerance of the fusion {fusion.name}", fusion.tolerance, 0)
    return [fusion.name]


FUSIONS = Registry("fusion", Fusion, BUILT_IN, _names)


def fuse(
    nodes: Iterable[Node],
    formats: Mapping[str, Format],
    turned_off: Collection[str],
    fusions: Iterable[Fusion] | None = None,
) -> tuple[list[Node], list[Node]]:
    """The pass for one row, and for many. `fusions` are by default all that are registered.

    A user's go first, so what they match does not depend on which of ours are on.
    """
    flow, fusions = Flow(nodes, formats), FUSIONS.values() if fusions is None else fusions
    for fusion in sorted(fusions, key=BUILT_IN.__contains__):
        if fusion.pattern and fusion.name not in turned_off:
            flow.rewrite(fusion)
    for_one = [*with_biases_apart(flow.nodes)] if "bias" in turned_off else flow.nodes
    return for_one, [*with_rope_apart(for_one)]


def with_rope_apart(nodes: Iterable[Node]) -> Iterator[Node]:
    """Many rows read each other's keys, so all must be stored first."""
    for node in nodes:
        if isinstance(node, Attend) and node.store:
            yield node.store
            node = node._replace(store=None)
        yield node


def with_biases_apart(nodes: Iterable[Node]) -> Iterator[Node]:
    """As after a library's matmul, one further step adds a bias and does what followed it."""
    for node in nodes:
        if not isinstance(node, Project) or not any(each.bias for each in node.outputs):
            yield node
            continue
        outputs, combines = [], list[Combine]()
        for matrix, bias, value, then in node.outputs:
            if bias:
                then = then or Combine(Epilogue.STORE, value, value)
                then, value = then._replace(new=value.unbiased, bias=bias), value.unbiased
            outputs.append(Output(matrix, None, value))
            combines += filter(None, [then])
        yield node._replace(outputs=tuple(outputs))
        yield from combines


def fusion_names(names: str | Iterable[str] | None) -> frozenset[str]:
    """Checks a user's choice: names, or one text of them with commas between, or "all"."""
    chosen = (
        {name.strip() for name in names.split(",")} if isinstance(names, str) else set(names or ())
    )
    if unknown := chosen - {*FUSIONS, "all", ""}:
        name = min(unknown)
        raise ValueError(
            f"unknown fusion {name!r}; choose from {', '.join(FUSIONS)} or all"
            + did_you_mean(name, FUSIONS)
        )
    return frozenset(FUSIONS if "all" in chosen else chosen - {""})
