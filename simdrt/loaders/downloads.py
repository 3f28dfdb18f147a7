"""Downloads. What is already on disk is used as it is, without asking the network."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from simdrt.errors import SimdrtError
from simdrt.loaders.gguf_file import part_names
from simdrt.loaders.hugging_face import SHARD_INDEX, weight_files
from simdrt.progress import progress_bar

TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json"
TIMEOUT_SECONDS = 30
READ_BYTES = 2**16
NOT_FOUND, REFUSED = 404, (401, 403)


def hub_model(
    repo: str,
    progress: bool,
    *,
    with_weights: bool = True,
    check: Callable[[Path], object] | None = None,
) -> Path:
    """The folder of a model in Hugging Face's cache, with the files that simdrt reads."""
    from huggingface_hub import try_to_load_from_cache

    with explained(
        f"{repo} from Hugging Face (no such path here; for GGUF, name owner/repo/file.gguf)"
    ):
        cached = try_to_load_from_cache(repo, "config.json")
        folder = (
            Path(cached).parent
            if isinstance(cached, str)
            else hub_file(repo, "config.json", False).parent
        )

    def fetch(name: str, *, optional: bool = False) -> None:
        with explained(f"{name} of {repo} from Hugging Face"):
            try:  # the folder is named for its commit, so every file comes from the same one
                hub_file(repo, name, progress and not optional, revision=folder.name)
            except OSError as error:
                if not (optional and _status(error) == NOT_FOUND):
                    raise

    needed = [
        *(folder / name for name in TOKENIZER_FILES),
        *(weight_files(folder) if with_weights else []),
    ]
    if not all(path.exists() for path in needed):
        if check:
            check(folder)  # refuse another architecture now, not after gigabytes
        for name in "generation_config.json", "chat_template.jinja", *TOKENIZER_FILES, SHARD_INDEX:
            fetch(name, optional=True)
        for path in weight_files(folder) if with_weights else []:
            fetch(path.name)
    return folder


def hub_gguf(repo: str, name: str, progress: bool) -> Path:
    """One file of a repository, and the other parts if it is split."""
    from huggingface_hub import try_to_load_from_cache

    paths = []
    for part in part_names(name):
        with explained(f"{part} of {repo} from Hugging Face (no such path here)"):
            cached = try_to_load_from_cache(repo, part)
            paths.append(
                Path(cached) if isinstance(cached, str) else hub_file(repo, part, progress)
            )
    return paths[0]


def hub_file(
    repo: str, name: str, progress: bool, *, revision: str | None = None, folder: str | None = None
) -> Path:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Bar(tqdm):
        """The library would hide its bar from logs, and cannot be told to for one call."""

        def __init__(self, *args: object, **options: object) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"disable": not progress})

    return Path(hf_hub_download(repo, name, revision=revision, local_dir=folder, tqdm_class=Bar))


def url_file(url: str, path: Path, n_bytes: int, progress: bool) -> Path:
    """Reads at most one block past `n_bytes`."""
    from urllib.request import urlopen

    with (
        urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        progress_bar(path.name, n_bytes, shown=progress, in_bytes=True) as advance,
    ):
        while file.tell() <= n_bytes and (block := response.read(READ_BYTES)):
            advance(file.write(block))
    return path


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns a failed download into one line."""
    try:
        yield
    except SimdrtError:
        raise
    except Exception as error:  # HTTP libraries share no base class
        status = _status(error)
        if status == NOT_FOUND:
            reason = "it was not found"
        elif status in REFUSED:
            reason = "it does not exist, or it is private or gated and needs `hf auth login`"
        else:
            reason = str(error.__cause__ or error).partition("\n")[0]
        raise SimdrtError(f"cannot download {what}: {reason}") from error


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, if there is one."""
    while error is not None and not hasattr(error, "response"):
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)
