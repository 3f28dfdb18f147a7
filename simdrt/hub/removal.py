"""Takes one model out of Hugging Face's cache, which other programs and other models share."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CachedFileInfo, CachedRevisionInfo, DeleteCacheStrategy, scan_cache_dir

from simdrt.errors import SimdrtError
from simdrt.files import is_same_file
from simdrt.files.gguf import part_names
from simdrt.hub import cache
from simdrt.hub.names import HubName


@dataclass(frozen=True)
class CacheRemoval:
    files: dict[Path, int]  # with the bytes that each frees: none, if another name has its content
    steps: list[DeleteCacheStrategy]

    def run(self) -> None:
        """The library only logs what it cannot delete."""
        for step in self.steps:
            step.execute()
            for path in filter(Path.exists, [*step.blobs, *step.snapshots, *step.repos]):
                raise SimdrtError(f"cannot delete {path}")


def removal_of(name: HubName) -> CacheRemoval | None:
    """None if the cache has nothing of it. A revision or a repository goes with its last file."""
    snapshot = cache.snapshot_of(name.repo, name.revision)
    if not snapshot.is_dir():
        return None
    folder, whole = cache.folder_of(name.repo), scan_cache_dir(cache.root())
    repo = next((each for each in whole.repos if is_same_file(each.repo_path, folder)), None)
    if not repo:
        raise SimdrtError(f"Hugging Face's library finds {folder} damaged; delete that by hand")
    revision = next((each for each in repo.revisions if each.commit_hash == snapshot.name), None)
    if not revision or not ((chosen := _files_of(name, revision)) or not revision.files):
        return None

    def is_inside(path: Path) -> bool:
        """A user may have linked the cache to files of their own."""
        return path.parent.resolve().is_relative_to(folder.resolve())

    if not all(is_inside(file.file_path) for file in chosen):
        raise SimdrtError(f"{snapshot} leads out of Hugging Face's cache; delete that by hand")
    kept = {file.blob_path for each in repo.revisions for file in each.files - chosen}
    blobs = {file.blob_path for file in chosen if is_inside(file.blob_path)} - kept
    sizes = {file.blob_path: file.size_on_disk for file in chosen if file.blob_path in blobs}
    in_order = sorted(chosen, key=lambda file: file.file_path)
    files = {file.file_path: sizes.pop(file.blob_path, 0) for file in in_order}

    # A fork has the same commits, and the library would take the first that it finds.
    alone = replace(whole, repos=frozenset([repo]))
    rest = alone.delete_revisions(*[revision.commit_hash] * (chosen == revision.files))
    # Links go first, since one that leads nowhere makes the library give up on a repository.
    steps = [
        replace(alone.delete_revisions(), blobs=frozenset(paths))
        for paths in (files, blobs - files.keys())
    ]
    if rest.repos:  # with what interrupted downloads have left
        left = {*repo.repo_path.glob("blobs/*")} - blobs
        files |= {path: path.stat().st_size for path in sorted(left) if path.exists()}
    return CacheRemoval(files, [*steps, replace(rest, blobs=frozenset())])


def _files_of(name: HubName, revision: CachedRevisionInfo) -> set[CachedFileInfo]:
    """Each GGUF model is one by itself, and all of a revision's other files are another."""
    files = {f.file_path.relative_to(revision.snapshot_path).as_posix(): f for f in revision.files}
    ggufs = {each for each in files if each.endswith(".gguf")}
    if not name.tag and not name.file:
        chosen = files.keys() - ggufs
    elif not (chosen := ggufs.intersection(_gguf_parts(name, ggufs))):
        return set()
    if not cache.files_by_tag(ggufs - chosen):  # a vision encoder, say, has no model left
        chosen |= ggufs
    return {files[each] for each in chosen}


def _gguf_parts(name: HubName, here: Collection[str]) -> list[str]:
    found = [name.file] if name.file else cache.with_tag(cache.files_by_tag(here), name.tag or "")
    if len(found) > 1:
        advice = f"name one as {name.repo}/FILE: {', '.join(found)}"
        raise SimdrtError(f"{name.repo} has several files tagged {name.tag}; {advice}")
    return part_names(found[0]) if found else []
