"""The checkpoints and tokenizers that simdrt can fetch by name: `models/catalogue.toml`."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from simdrt.files import reading
from simdrt.hub import downloads
from simdrt.runtime.cache import cache_folder, prepare_entry
from simdrt.system.files import open_private

# A wheel carries the folder inside the package; a clone has it beside the package.
_PACKAGE = Path(__file__).parents[1]
FOLDER = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"


@dataclass(frozen=True)
class Entry:
    path: str
    bytes: int
    sha256: str
    licence: str
    repo: str = ""
    url: str = ""

    @property
    def address(self) -> str:
        return self.url or f"https://huggingface.co/{self.repo}/resolve/main/{self.path}"

    def find(self) -> Path | None:
        """The file, if the user put it in `models/` or it was downloaded before."""
        path = self.cached_path
        if (FOLDER / path.name).is_file():
            return FOLDER / path.name
        if not (path.is_file() and path.stat().st_size == self.bytes):
            return None
        try:
            open_private(path).close()
        except OSError:  # others could have changed it
            return path if self._is_right(path) else None
        return path

    def fetch(self, progress: bool, instead: str = "name its path") -> Path:
        """`instead` is how a user could give the file without the catalogue."""
        if path := self.find():
            return path
        path = self.cached_path
        by_hand = f"get {self.address} yourself, and put it in {path.parent}, or {instead}"
        with downloads.explained(path.name, by_hand):
            self._download(path, progress)
        return path

    @property
    def cached_path(self) -> Path:
        return cache_folder() / "downloads" / self.sha256[:16] / PurePosixPath(self.path).name

    def _is_right(self, path: Path) -> bool:
        import hashlib

        with reading(path), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256

    def _download(self, path: Path, progress: bool) -> None:
        """The file gets its name only when it is whole and right."""
        prepare_entry(path)
        for parent in path.parents[:2]:  # it is public, and the cache may be shared
            parent.chmod(0o755)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            if self.repo:
                fresh = downloads.hub_file(self.repo, self.path, progress, folder=folder)
            else:
                fresh = downloads.url_file(self.url, Path(folder, path.name), self.bytes, progress)
            if not self._is_right(fresh):
                raise ValueError("what came does not match its SHA-256")
            fresh.chmod(0o644)
            fresh.replace(path)


@functools.cache
def _entries(section: str) -> dict[str, Entry]:
    import tomllib  # a start on any other model needs neither this nor `hashlib`

    catalogue = tomllib.loads((FOLDER / "catalogue.toml").read_text("utf-8"))
    return {name: Entry(**fields) for name, fields in catalogue[section].items()}


def models() -> dict[str, Entry]:
    return _entries("models")


def tokenizers() -> dict[int, Entry]:
    """By vocabulary size."""
    return {int(size): entry for size, entry in _entries("tokenizers").items()}
