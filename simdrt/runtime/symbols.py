"""The symbols that an object file needs from elsewhere. llvmlite shows only its sections."""

import struct
from collections.abc import Iterator

import llvmlite.binding as llvm

MACH_O_MAGIC, MACH_O_HEADER_BYTES, MACH_O_SYMBOL_TABLE = b"\xcf\xfa\xed\xfe", 32, 2

# Of a symbol: where its name starts, and its section. Section 0 is another file's.
ELF_SYMBOL, MACH_O_SYMBOL = struct.Struct("<I 2x H 16x"), struct.Struct("<I x B 10x")


def undefined_symbols(code: bytes) -> set[str]:
    """By their names in C. LLVM's JIT takes Mach-O on macOS, and ELF elsewhere, Windows too."""
    if code.startswith(MACH_O_MAGIC):
        return {name.removeprefix("_") for name in _names(MACH_O_SYMBOL, *_mach_o_tables(code))}
    return set(_names(ELF_SYMBOL, *_elf_tables(code))) - {""}


def _names(symbol: struct.Struct, symbols: bytes, names: bytes) -> Iterator[str]:
    for start, section in symbol.iter_unpack(symbols):
        if section == 0:
            yield names[start : names.index(0, start)].decode()


def _elf_tables(code: bytes) -> tuple[bytes, bytes]:
    tables = {
        section.name(): section.data()
        for section in llvm.ObjectFileRef.from_data(code).sections()
        if section.name() in (b".symtab", b".strtab")
    }
    return tables[b".symtab"], tables[b".strtab"]


def _mach_o_tables(code: bytes) -> tuple[bytes, bytes]:
    """After the header come load commands, each of which starts with its kind and its size."""
    at = MACH_O_HEADER_BYTES
    while (command := struct.unpack_from("<2I", code, at))[0] != MACH_O_SYMBOL_TABLE:
        at += command[1]
    symbols_at, n_symbols, names_at = struct.unpack_from("<3I", code, at + 8)
    return code[symbols_at:][: n_symbols * MACH_O_SYMBOL.size], code[names_at:]
