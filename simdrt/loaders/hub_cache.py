"""Finds files in Hugging Face's cache, by its documented layout.

The library's own look-up imports its HTTP client, which would add a third to a start.
"""

import os
from pathlib import Path

from huggingface_hub import constants


def _folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def _snapshot(repo: str, revision: str | None) -> Path:
    """A branch or a tag is a file that holds a commit's name."""
    commit = revision or "main"
    if os.path.isfile(reference := _folder(repo) / "refs" / commit):
        commit = reference.read_text("ascii", errors="replace").strip()
    return _folder(repo) / "snapshots" / commit


def find(repo: str, name: str, revision: str | None) -> Path | None:
    is_inside = not Path(name).anchor and ".." not in Path(name).parts
    path = _snapshot(repo, revision) / name
    return path if is_inside and os.path.isfile(path) else None


def knows(snapshot: Path, name: str) -> bool:
    """Whether the file is there, or its commit is known to have none."""
    absent = snapshot.parents[1] / ".no_exist" / snapshot.name
    return (snapshot / name).is_file() or (absent / name).is_file()


def gguf_names(repo: str, revision: str | None) -> set[str]:
    snapshot = _snapshot(repo, revision)
    paths = snapshot.rglob("*.gguf") if os.path.isdir(snapshot) else ()
    return {path.relative_to(snapshot).as_posix() for path in paths if path.is_file()}
