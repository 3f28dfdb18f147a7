"""The checkpoints and tokenizers that simdrt can fetch by name: `models/catalogue.toml`."""

import functools
import hashlib
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from simdrt.errors import SimdrtError
from simdrt.loaders import downloads
from simdrt.runtime.cache import cache_folder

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

    def find(self) -> Path | None:
        """The file, if the user put it in `models/` or it was downloaded before."""
        path = self._cached_path()
        if (FOLDER / path.name).is_file():
            return FOLDER / path.name
        return path if path.is_file() and path.stat().st_size == self.bytes else None

    def fetch(self, progress: bool) -> Path:
        if path := self.find():
            return path
        self._download(path := self._cached_path(), progress)
        return path

    def _cached_path(self) -> Path:
        return cache_folder() / "downloads" / self.sha256[:16] / PurePosixPath(self.path).name

    def _download(self, path: Path, progress: bool) -> None:
        """The file gets its name only when it is whole and right."""
        with downloads.explained(f"{path.name} from {self.url or self.repo + ' on Hugging Face'}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                if self.repo:
                    fresh = downloads.hub_file(self.repo, self.path, progress, folder=folder)
                else:
                    fresh = downloads.url_file(
                        self.url, Path(folder, path.name), self.bytes, progress
                    )
                with fresh.open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() != self.sha256:
                        raise SimdrtError(f"the download of {path.name} does not match its SHA-256")
                fresh.replace(path)


@functools.cache
def _entries(section: str) -> dict[str, Entry]:
    catalogue = tomllib.loads((FOLDER / "catalogue.toml").read_text("utf-8"))
    return {name: Entry(**fields) for name, fields in catalogue[section].items()}


def models() -> dict[str, Entry]:
    return _entries("models")


def tokenizers() -> dict[int, Entry]:
    """By vocabulary size."""
    return {int(size): entry for size, entry in _entries("tokenizers").items()}
