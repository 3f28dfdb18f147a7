"""Looks in Hugging Face's cache, by its documented layout. Only their library writes there.

The library's own look-up imports its HTTP client, which would add a third to a start.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from simdrt.files.gguf import PART_NAME

# Folders with an empty file for each that a commit lacks. Earlier releases kept the second.
ABSENT = ".no_exist", ".simdrt_no_exist"
# A vision encoder, calibration data, a draft head or macOS's ._ file: never the model itself.
COMPANION = re.compile(r"mmproj|imatrix|(?<![a-z])mtp(?![a-z])|(^|/)\._", re.IGNORECASE)
TAG = re.compile(r"(?<![A-Z\d])(?:UD-)?(?:[IT]?Q\d|(?:B?F|FP)(?:16|32)|[MN][XV]FP\d)\w*")


def root() -> Path:
    home = os.getenv(
        "HF_HOME", os.path.join(os.getenv("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    )
    path = os.getenv("HF_HUB_CACHE", os.getenv("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub")))
    return Path(os.path.expandvars(os.path.expanduser(path))).absolute()


def folder_of(repo: str) -> Path:
    return root() / f"models--{repo.replace('/', '--')}"


def snapshot_of(repo: str, revision: str | None) -> Path:
    """The folder of a commit, which may not exist. A branch or a tag is a file that names one."""
    folder, commit = folder_of(repo), revision or "main"
    if os.path.isfile(reference := folder / "refs" / commit):
        commit = reference.read_text("ascii", errors="replace").strip()
    return folder / "snapshots" / commit


def has(snapshot: Path, name: str) -> bool:
    """The library gives a file its name only when it is whole."""
    is_inside = not Path(name).anchor and ".." not in Path(name).parts
    return is_inside and os.path.isfile(snapshot / name)


def listing(snapshot: Path) -> set[str]:
    """All of the commit's files, as `snapshot_download` notes them. Empty if it has not."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        path = snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
        return set(json.loads(path.read_bytes())["files"])
    return set()


def lacking(snapshot: Path, names: Iterable[str]) -> list[str]:
    """Those that are not here, unless the commit is known to have no such file."""
    folders = snapshot, *(snapshot.parents[1] / absent / snapshot.name for absent in ABSENT)
    unknown = [name for name in names if not any(has(folder, name) for folder in folders)]
    listed = listing(snapshot) if unknown else None
    return [name for name in unknown if not listed or name in listed]


def gguf_names(snapshot: Path) -> list[str]:
    paths = snapshot.rglob("*.gguf") if os.path.isdir(snapshot) else ()
    return [path.relative_to(snapshot).as_posix() for path in paths if os.path.isfile(path)]


def files_by_tag(names: Iterable[str]) -> dict[str, list[str]]:
    """The tags, such as Q4_K_M, that tell a repository's GGUF files apart.

    A split model is listed by its first part, and one with no usual tag under its whole name.
    """
    found: dict[str, list[str]] = {}
    for name in sorted(names):
        part = PART_NAME.fullmatch(name)
        if (
            name.endswith(".gguf")
            and not COMPANION.search(name)
            and (not part or int(part[2]) == 1)
        ):
            stem = (part[1] if part else name.removesuffix(".gguf")).upper()
            tag = [stem.rpartition("/")[2], *TAG.findall(stem)][-1]
            found.setdefault(tag, []).append(name)
    return found


def with_tag(files: dict[str, list[str]], tag: str) -> list[str]:
    """People leave out the UD- of Unsloth's tags."""
    return files.get(tag.upper()) or files.get(f"UD-{tag.upper()}", [])


def hub_paths() -> dict[str, Path]:
    """Folders that have a `config.json`, and GGUF files, under the names that reach them with no
    network. None is opened, so any may be unfit."""
    folders = sorted(root().glob("models--*"))
    repos = (folder.name.removeprefix("models--").replace("--", "/") for folder in folders)
    return {name: path for repo in repos for name, path in names_in(repo).items()}


def names_in(repo: str) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for snapshot, revision in _revisions(folder_of(repo)).items():
        at = "" if revision == "main" else f"@{revision}"
        found |= {f"{repo}{part}{at}": path for part, path in _contents(snapshot)}
    return found


def _revisions(folder: Path) -> dict[Path, str]:
    """Each snapshot's best name: the main branch, another one, or its commit."""
    snapshots, refs = folder / "snapshots", folder / "refs"
    names = {snapshot: snapshot.name for snapshot in sorted(snapshots.glob("*"))}
    for ref in sorted(refs.rglob("*"), key=lambda ref: ref == refs / "main"):
        with suppress(OSError):  # a folder of them, or another user's
            commit = ref.read_text("ascii", errors="replace").strip()
            if snapshots / commit in names:
                names[snapshots / commit] = ref.relative_to(refs).as_posix()
    return names


def _contents(snapshot: Path) -> Iterator[tuple[str, Path]]:
    """With what follows the repository in each one's name."""
    if os.path.isfile(snapshot / "config.json"):
        yield "", snapshot
    for tag, files in files_by_tag(gguf_names(snapshot)).items():
        for file in files:
            is_usual = len(files) == 1 and TAG.fullmatch(tag)
            yield f":{tag}" if is_usual else f"/{file}", snapshot / file
