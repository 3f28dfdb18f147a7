"""A hub model's outline: its small files, and only the headers of its weights.

It goes in a folder of the caller's, so that no cache takes it for a model.
"""

from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from simdrt.errors import SimdrtError
from simdrt.files import MAX_JSON_BYTES, HeaderOnly, gguf, safetensors
from simdrt.hub import catalogue, downloads, names
from simdrt.hub.downloads import RemoteFile, explained

Read = Callable[[RemoteFile, Path], object]


def fetch(
    name: str,
    folder: Path,
    check: Callable[[Path], object],
    extras: Callable[[Path], Iterable[str]],
) -> tuple[Path, int]:
    """What to open, and the bytes of a download. `check` and `extras` are `locate`'s."""
    if not (hub := names.hub_name(name)):
        return _of_catalogue(catalogue.models()[name.removesuffix(".bin")], folder)
    outline = _Outline(hub, folder)
    with names.suggesting(name):
        file = outline.tagged(hub.tag) if hub.tag else hub.file
        path = outline.of_gguf(file) if file else outline.of_folder(check, extras)
    return HeaderOnly(path), outline.n_bytes


def _of_catalogue(entry: catalogue.Entry, folder: Path) -> tuple[Path, int]:
    """Only its size shows that a llama2.c checkpoint is one, so zeros stand for the weights."""
    from huggingface_hub import hf_hub_url

    with explained(entry.path), (path := folder / entry.cached_path.name).open("wb") as file:
        file.write(RemoteFile(entry.url or hf_hub_url(entry.repo, entry.path)).data)
        file.truncate(entry.bytes)
    return path, entry.bytes


class _Outline(downloads.Repository):
    def __init__(self, hub: names.HubName, folder: Path) -> None:
        super().__init__(hub.repo, hub.revision, progress=False)
        self._place, self.n_bytes = folder, 0

    def of_gguf(self, name: str) -> Path:
        for part in gguf.part_names(name):
            path = self._place / PurePosixPath(part).name
            self._save(part, _read_gguf_header, path)
        return path

    def of_folder(
        self, check: Callable[[Path], object], extras: Callable[[Path], Iterable[str]]
    ) -> Path:
        folder = self._place
        self._save_listed("config.json")
        self._save_any(extras(folder))
        check(folder)
        self._save_any([*downloads.SETTINGS_FILES, safetensors.SHARD_INDEX, "tokenizer.json"])
        if not (folder / "tokenizer.json").exists():
            self._save_any(downloads.OLDER_VOCABULARIES)
        is_whole = safetensors.WEIGHTS in self._files  # it wins over shards
        for path in (
            [folder / safetensors.WEIGHTS] if is_whole else safetensors.weight_files(folder)
        ):
            self._save_listed(path.name, _read_safetensors_header)
        return folder

    def _save_any(self, small_files: Iterable[str]) -> None:
        for name in small_files:
            if name in self._files and not (self._place / name).exists():
                self._save_listed(name)

    def _save_listed(self, name: str, read: Read | None = None) -> None:
        with explained(f"{self._name} from Hugging Face (no such path here)"):
            self._first_listed([name], self._revision)
        self._save(name, read or _read_whole, self._place / name)

    def _save(self, name: str, read: Read, path: Path) -> None:
        """As much of a file as `read` takes."""
        from huggingface_hub import hf_hub_url

        with explained(f"{name} of {self._name} from Hugging Face"):
            read(file := RemoteFile(hf_hub_url(self._repo, name, revision=self._revision)), path)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(file.data)
        self.n_bytes += file.size


def _read_whole(file: RemoteFile, path: Path) -> None:
    if len(file.read(MAX_JSON_BYTES + 1)) > MAX_JSON_BYTES:
        raise SimdrtError(f"{path.name} is over the limit of {MAX_JSON_BYTES:,} bytes")


def _read_safetensors_header(file: RemoteFile, path: Path) -> None:
    if (length := int.from_bytes(file.read(8), "little")) <= MAX_JSON_BYTES:  # or it is refused
        file.read(length)


def _read_gguf_header(file: RemoteFile, path: Path) -> None:
    gguf.read_header(file, file.size, path)
