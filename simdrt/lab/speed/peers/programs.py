"""Finding a peer's program, running it, and telling how it was built."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from simdrt.codegen.targets import Target, host_targets, is_x86
from simdrt.errors import SimdrtError
from simdrt.lab.failures import failure

USUAL_FOLDERS = "", "bin", "build/bin", "Scripts"

# How one telling instruction of each x86 extension starts: its prefix, which has the vector's
# width, and then its opcode. These are packed float FMAs, and vpdpbusd.
_VEX_256 = rb"\xc4[\x02\x22\x42\x62\x82\xa2\xc2\xe2][%s]" % re.escape(bytes(range(5, 128, 8)))
_EVEX_512 = rb"\x62[%s][%s][\x40-\x5f\xc0-\xdf]" % (
    re.escape(bytes(range(2, 256, 16))),
    re.escape(bytes(range(5, 128, 8))),
)
SIGNATURES = {
    "avx2": _VEX_256 + rb"[\x98\xa8\xb8]",
    "avxvnni": _VEX_256 + rb"\x50",
    "avx512f": _EVEX_512 + rb"[\x98\xa8\xb8]",
    "avx512vnni": _EVEX_512 + rb"\x50",
}
BYTES_PER_CHANCE_MATCH = 10**6  # random bytes give one match in ten million


def find_program(peer: str, name: str, place: str) -> Path:
    """`place` is the program, a checkout or a build folder; with none, PATH is searched."""
    path = Path(place).expanduser()
    if place and path.is_dir():
        found = shutil.which(name, path=os.pathsep.join(str(path / f) for f in USUAL_FOLDERS))
    else:
        found = shutil.which(str(path) if place else name)
    if found is None:
        where = f"at {place}" if place else "on PATH"
        raise SimdrtError(f"found no program {name} {where}; build it, and give --vs {peer}=PATH")
    return Path(found).absolute()


def environment(n_threads: int) -> dict[str, str]:
    names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
    return os.environ | dict.fromkeys(names, str(n_threads))


def run_program(
    command: Iterable[object], n_threads: int, folder: Path, *, may_fail: bool = False
) -> subprocess.CompletedProcess[str]:
    """In a scratch folder, since some leave logs behind."""
    words = list(map(str, command))
    done = subprocess.run(
        words,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=environment(n_threads),
        cwd=folder,
    )
    if done.returncode and not may_fail:
        raise failure(f"`{' '.join(words)}` ended with code {done.returncode}", done.stderr)
    return done


def version_of(program: Path) -> str:
    """For a program that reports none: the commit of its checkout, or else its own checksum."""
    if (program.parent / ".git").exists() and shutil.which("git"):
        commit = run_program(
            ["git", "rev-parse", "--short", "HEAD"], 1, program.parent, may_fail=True
        )
        if not commit.returncode:
            return commit.stdout.strip()
    return f"sha256 {hashlib.sha256(program.read_bytes()).hexdigest()[:8]}"


def extensions_in(files: Iterable[Path]) -> set[str]:
    """The x86 extensions that some of the files have code for."""
    found = set()
    for file in {file.resolve() for file in files}:
        code = file.read_bytes()
        for extension, signature in SIGNATURES.items():
            if len(re.findall(signature, code)) > len(code) // BYTES_PER_CHANCE_MATCH:
                found.add(extension)
    return found


def inspect_build(
    files: Iterable[Path], wanted: Iterable[str], ours: Target
) -> tuple[str | None, list[str]]:
    """The best target that it runs here, and a handicap if it lacks what is `wanted` of ours."""
    if not is_x86():
        return None, []
    found = extensions_in(files)
    found |= {"avx2"} if "avx512f" in found else set()
    best = next(each for each in host_targets() if each.features & {*SIGNATURES} <= found)
    missing = " or ".join(sorted((ours.features & {*wanted}) - found))
    return best.name, [f"no {missing}"] if missing else []
