"""What the CPU really runs: a kernel's assembly, its hot loop, and what each instruction does.

The assembly must have LLVM's comments, which say what loop each block is in.
"""

import functools
import inspect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import llvmlite.binding as llvm

from simdrt.codegen.targets import Target, choose_target
from simdrt.lab.models import Loaded
from simdrt.runtime.compiler import compile_kernels
from simdrt.runtime.kernel import Kernel
from simdrt.simd import Struct

FUNCTION = re.compile(r"-- Begin function (\S+)")
WRAPPER = re.compile(
    r"_*(ZN7cpython|cfunc\.|NRT_|nrt_|\.dtor)"
)  # Numba's, around a user's function
BLOCK = re.compile(r"\.?L(BB\d+_\d+):|(?:#|//|;) %bb\.\d+:")
JUMP_TARGET = re.compile(r"\bL(BB\d+_\d+)$")
NO_WAY_ON = re.compile(r"(jmpq?|b|br|retq?)\b")
COMMENT = re.compile(r"\s(# |//|; ).*")
VECTOR_REGISTER = r"%[xyz]mm|\b[vsq]\d"
MAX_LISTED = 20  # a longer loop is shown by kind of instruction

# x86's names, then Arm's. The first match wins.
MULTIPLIES = {
    r"v?fn?m(add|sub)|fml[as]": "multiply and add",
    r"vpdpbusd|sdot": "multiply four bytes a lane, and add",
    r"v?pmadd": "multiply bytes or halves, and add pairs",
    r"v?(pmul|mul[ps])|fmul": "multiply",
}
MEANINGS = MULTIPLIES | {
    r"\S+ .*(\(%rsp\)|-\d+\(%rbp\))|(ld|st)\S+ .*\[sp": "use the stack: the registers are full",
    r"v?(padd|psub|add[ps]|sub[ps])|f(add|sub)|(add|sub)\S* v": "add or subtract",
    r"v?p(sign|abs)|f?(abs|neg)\S* v": "give each number a sign, or take it off",
    r"v?(div|sqrt)[ps]|f(div|sqrt)": "divide, or take a root",
    r"v?p?(max|min|cmp[a-z]*[ps][sd] |cmp\w+ .*mm|blend)|f(max|min|cm[egl])": "compare or select",
    r"v?(pand|por|pxor|ps[rl][al]|pternlog|andn?p|x?orp|gf2p8)|[su]?sh[lr]|and\S* v": "move bits",
    r"v?(cvt|pmov[sz]x|rndscale|round)|[su]cvtf|fcvt": "convert",
    r"v?p?broadcast|dup|ld1r": "copy one number to every lane",
    r"v?p?(shuf|perm|unpck|insert|extract|insr|extr|align)|tbl|zip|ext": "rearrange lanes",
    r"prefetch|prfm": "prefetch",
    r"v?mov\S* .*\)( {\S+})*$|st[rpu1]": "store",
    r"v?mov\S* .*\(|ld[rpu1]": "load",
    r"v?mov\S* .*mm|mov\S* v": "copy a register",
    r"j|b(\.| )|[ct]bn?z|cmp|test": "test and jump: the loop's end, or an array's",
    r"call|blr? ": "call a function",
    r"k\w+ ": "work on a mask",
    rf".*({VECTOR_REGISTER})": "other work on vectors",
    r"": "count, or work out an address",
}
LANES_OF = {"%zmm": "16 lanes", "%ymm": "8 lanes", "%xmm": "4 lanes", r"\.4s": "4 lanes"}

# What the built-in kernels' compile-time parameters are. Any other goes by its own name.
PARAMETERS = {
    "rule": "recurrence",
    "format": "weights' format",
    "form": "what the input becomes",
    "cache": "KV cache's type",
    "n": "sums of 16 lanes side by side",
    "t": "input rows at once",
    "short_t": "rows of a shorter last tile",
    "prefetch_bytes": "bytes prefetched ahead",
    "has_scales": "scales each input first",
    "unpacking": "how the weights are unpacked",
    "is_layer_norm": "with a LayerNorm",
    "n_keys": "vectors of keys at once",
    "n_values": "vectors of values at once",
    "with_rope": "does RoPE too",
}


class Instruction(str):
    """Each is an object of its own, so a loop knows which lines of a listing are in it."""


class Listing(str):
    """A notebook shows it as it prints."""

    def __repr__(self) -> str:
        return str(self)


Loop = list[Instruction]  # one turn


def hot_loop(function: Any, kernel: str = "") -> str:
    """The inner loop with the most arithmetic, annotated, for the types last compiled.

    It takes an njit function, a `@simd.kernel`, or a model and the start of its kernels' names.
    """
    return _listing(function, kernel, whole=False)


def assembly(function: Any, kernel: str = "") -> str:
    """All of the code, with its hot loop marked. It takes what `hot_loop` does."""
    return _listing(function, kernel, whole=True)


def _listing(function: Any, kernel: str, whole: bool) -> Listing:
    if isinstance(function, Loaded):
        return listings_of(kernel, function.engine.kernels, function.engine.target, whole)
    if kernel:
        raise ValueError("a kernel's name chooses among a model's kernels, and this is no model")
    name = str(function) if isinstance(function, Kernel) else getattr(function, "__name__", "")
    if isinstance(function, Kernel) and _is_for_plans(function):
        code = next(compile_kernels([function], choose_target(), as_assembly=True)).decode()
    else:
        code = _assembly_here(function, name)
    if whole:
        return Listing(whole_listing(name, code))
    if not (loops := busiest_loops(blocks_of(code))):
        raise ValueError(f"{name} has no loop; `lab.assembly` shows its code")
    heading = f"# {name}: {len(loops[0])} instructions in each turn of its hot loop"
    return Listing(f"{heading}\n{annotated(loops[0])}")


def _is_for_plans(kernel: Kernel) -> bool:
    first = next(iter(inspect.signature(kernel.function).parameters.values()), None)
    return bool(
        first and isinstance(first.annotation, type) and issubclass(first.annotation, Struct)
    )


def _assembly_here(function: Any, name: str) -> str:
    """Of what Numba compiles in this process."""
    import numba
    from numba.core.registry import cpu_target

    dispatcher = function.dispatcher if isinstance(function, Kernel) else function
    if not numba.extending.is_jitted(dispatcher):
        raise TypeError(
            f"expected an njit function, a @simd.kernel or a loaded model, not {function!r:.60}"
        )
    if not dispatcher.signatures:
        raise ValueError(f"{name} has no code yet: call it once, and it is compiled")
    if dispatcher.stats.cache_hits[signature := dispatcher.signatures[-1]]:
        # The disk cache holds only machine code, so it is compiled again.
        options = {k: v for k, v in dispatcher.targetoptions.items() if k != "nopython"}
        if isinstance(function, Kernel):
            dispatcher = function.dispatcher_with(nogil=True)
        else:
            dispatcher = numba.njit(locals=dispatcher.locals, **options)(dispatcher.py_func)
        dispatcher.compile(signature)
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)
    machine.set_asm_verbosity(True)
    return machine.emit_assembly(llvm.parse_assembly(dispatcher.inspect_llvm(signature)))


def _parameters_of(kernel: Kernel) -> list[str]:
    return [PARAMETERS.get(name, name) for name in kernel.parameters]


def legend(kernels: Iterable[Kernel]) -> list[str]:
    forms = (f"  {k.name}[{'; '.join(_parameters_of(k))}]" for k in kernels if k.parameters)
    return ["In brackets are the constants that a kernel was compiled for:", *dict.fromkeys(forms)]


def listings_of(name: str, kernels: Iterable[Kernel], target: Target, whole: bool) -> Listing:
    """Of a model's kernels. Loops are in brief, unless the name is one kernel's whole name."""
    kernels, start = list(dict.fromkeys(kernels)), str(name).replace(" ", "")
    chosen = [kernel for kernel in kernels if str(kernel).replace(" ", "").startswith(start)]
    if not (start and chosen):
        problem = f"no kernel's name starts with {name!r}" if start else "give a kernel's name"
        raise ValueError(f"{problem}; there are {'; '.join(map(str, kernels))}")
    in_full, parts = str(chosen[0]).replace(" ", "") == start, []
    for kernel, code in zip(chosen, compile_kernels(chosen, target, as_assembly=True), strict=True):
        values = (getattr(value, "name", value) for value in kernel.constants.values())
        constants = "; ".join(map("{}: {}".format, _parameters_of(kernel), values))
        title, explained = f"{kernel} on {target.name}", f"# {constants or 'it has no constants'}"
        if whole:
            parts.append(whole_listing(title, code.decode()).replace("\n", f"\n{explained}\n", 1))
            continue
        for loop in busiest_loops(blocks_of(code.decode()))[: None if in_full else 1]:
            heading = f"# {title}: {len(loop)} instructions a turn"
            parts.append(f"{heading}\n{explained}\n{annotated(loop, in_full)}")
    hint = f"# For every instruction, give a whole name: '{chosen[0]}'"
    return Listing("\n\n".join(parts if in_full or whole else [*parts, hint]))


@dataclass
class Block:
    function: str
    name: str
    loop: str = ""  # the name of its loop's first block
    is_inner_header: bool = False
    code: list[Instruction] = field(default_factory=list)


def blocks_of(assembly: str) -> list[Block]:
    blocks = [Block("", "")]
    for line in assembly.splitlines():
        if start := FUNCTION.search(line):
            blocks.append(Block(start[1], f"unnamed {len(blocks)}"))
        elif start := BLOCK.match(line):
            blocks.append(Block(blocks[-1].function, start[1] or f"unnamed {len(blocks)}"))
        block = blocks[-1]
        if "Inner Loop Header" in line:
            block.loop, block.is_inner_header = block.name, True
        elif member := re.search(r"in Loop: Header=(\w+)", line):
            block.loop = member[1]
        elif re.match(r"\t[a-z{]", line):
            words = COMMENT.sub("", line).replace("{vex}", "").split()
            block.code.append(Instruction(" ".join(map(_demangled, words))))
    return [block for block in blocks if not WRAPPER.match(block.function)]


def _demangled(word: str) -> str:
    """Numba's name of a function holds its module, its own name, and its arguments' types."""
    if not (start := re.search(r"_+ZN(?=\d)", word)):
        return word
    rest, name = word[start.end() :], ""
    while length := re.match(r"\d+", rest):
        stop = length.end() + int(length[0])
        name, rest = rest[length.end() : stop], rest[stop:]
    return word[: start.start()] + re.sub(r"_[0-9a-f]{12}$", "", name)  # a kernel's hash


def whole_listing(title: str, assembly: str) -> str:
    """Without directives and data. The function that has the hot loop comes first."""
    blocks = blocks_of(assembly)
    hot = {id(each) for loop in busiest_loops(blocks)[:1] for each in loop}
    functions = [[*each] for _, each in itertools.groupby(blocks, lambda block: block.function)]
    functions.sort(key=lambda own: not any(id(each) in hot for b in own for each in b.code))
    width = max((len(each) for b in blocks for each in b.code if id(each) in hot), default=0)

    def lines(own: list[Block]) -> Iterator[str]:
        yield f"\n{_demangled(own[0].function)}:"
        for block in own:
            if block.name.startswith("BB"):
                yield f".L{block.name}:"
            for each in block.code:
                yield f"> {each:<{width}}  # {meaning(each)}" if id(each) in hot else f"  {each}"

    count = sum(len(block.code) for block in blocks)
    marked = f"> marks the {len(hot)} in a turn of its hot loop" if hot else "it has no loop"
    code = (line for own in functions if any(block.code for block in own) for line in lines(own))
    return "\n".join([f"# {title}: {count:,} instructions; {marked}", *code])


def busiest_loops(blocks: list[Block]) -> list[Loop]:
    """Of the loops that hold no other: the busiest, then any with half as many multiplies."""
    named = {block.name: block for block in blocks}
    below = {block.name: following.name for block, following in itertools.pairwise(blocks)}

    @functools.cache
    def rest_of_turn(name: str) -> Loop:
        """The way round with the most multiplies, and of those the shortest: no array's edge."""
        block, ways = named[name], list[Loop]()
        exits = [
            (found[1], block.code[: index + 1])
            for index, instruction in enumerate(block.code)
            if (found := JUMP_TARGET.search(instruction))
        ]
        if not (block.code and NO_WAY_ON.match(block.code[-1])):
            exits.append((below.get(name, ""), block.code))
        for target, code in exits:
            if target in named and named[target].loop == block.loop:
                ways.append(code + ([] if target == block.loop else rest_of_turn(target)))
        return max(ways, key=lambda way: (_n_multiplies(way), -len(way)), default=block.code)

    loops = [rest_of_turn(block.name) for block in blocks if block.is_inner_header]
    loops.sort(key=lambda loop: (-_n_multiplies(loop), -_n_vector_operations(loop), len(loop)))
    return [loop for loop in loops if 2 * _n_multiplies(loop) >= _n_multiplies(loops[0])]


def _n_multiplies(loop: Loop) -> int:
    return sum(bool(re.match("|".join(MULTIPLIES), instruction)) for instruction in loop)


def _n_vector_operations(loop: Loop) -> int:
    return sum(bool(re.search(VECTOR_REGISTER, instruction)) for instruction in loop)


def meaning(instruction: str) -> str:
    words = next(words for pattern, words in MEANINGS.items() if re.match(pattern, instruction))
    if re.match(r"(?!v?p?broadcast)\S+s[sd] .*%xmm", instruction):
        return f"{words} (one number)"
    widths = [lanes for register, lanes in LANES_OF.items() if re.search(register, instruction)]
    return f"{words} ({widths[0]})" if widths else words


def annotated(loop: Loop, in_full: bool = False) -> str:
    if in_full or len(loop) <= MAX_LISTED:
        rows = [(str(instruction), meaning(instruction)) for instruction in loop]
    else:
        kinds = defaultdict[str, Counter[str]](Counter)
        for instruction in loop:
            kinds[meaning(instruction)][instruction.split()[0]] += 1
        rows = [
            (f"{names.total():>4} x {', '.join(name for name, _ in names.most_common(3))}", words)
            for words, names in sorted(kinds.items(), key=lambda kind: -kind[1].total())
        ]
    width = max(len(code) for code, _ in rows)
    return "\n".join(f"{code:<{width}}  # {words}" for code, words in rows)
