"""Finds the loop in which a kernel spends its time, and says what its instructions do.

The assembly must have LLVM's comments, which say what loop each block is in.
"""

import functools
import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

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

Loop = list[str]  # the instructions of one turn


@dataclass
class _Block:
    name: str
    loop: str = ""  # the name of its loop's first block
    is_inner_header: bool = False
    code: list[str] = field(default_factory=list)


def _blocks(assembly: str) -> list[_Block]:
    blocks = [_Block("")]
    for line in assembly.splitlines():
        if start := BLOCK.match(line):
            blocks.append(_Block(start[1] or f"unnamed {len(blocks)}"))
        block = blocks[-1]
        if "Inner Loop Header" in line:
            block.loop, block.is_inner_header = block.name, True
        elif member := re.search(r"in Loop: Header=(\w+)", line):
            block.loop = member[1]
        elif re.match(r"\t[a-z{]", line):
            block.code.append(" ".join(COMMENT.sub("", line).replace("{vex}", "").split()))
    return blocks


def busiest_loops(assembly: str) -> list[Loop]:
    """Of the loops that hold no other: the busiest, then any with half as many multiplies."""
    blocks = _blocks(assembly)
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
            if named[target].loop == block.loop:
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
        rows = [(instruction, meaning(instruction)) for instruction in loop]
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
