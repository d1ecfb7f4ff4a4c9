"""The feature cache: tensors filed under a hash of all that they were computed from. Runs share it."""

import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from track_transfer.utils.files import hash_values, remove_stale_temp_files, write_bytes

# Part of the key of each kind of entry. Increment it when a code change alters what such an entry holds, and with it
# the versions of the kinds and stages that are computed from it. A kind that is not listed has version 1.
CACHE_VERSIONS = {
    "box candidates": 1,
    "clips": 1,
    "fc7": 1,
    "flows": 1,
    "mask transfer": 1,
    "name detections": 1,
    "name embeddings": 1,
    "photos": 1,
    "pictures": 1,
    "projections": 1,
    "proposals": 1,
    "pyramids": 1,
    "readable": 1,
    "region candidates": 1,
    "regions": 1,
    "segments": 1,
    "source scores": 1,
    "tiles": 1,
    "tracked videos": 1,
    "training": 1,
    "window transfer": 1,
}
# Entries hold thumbnails and features of the user's images, so only their owner may read them.
DIRECTORY_MODE, FILE_MODE = 0o700, 0o600
ENTRY_PATTERN = f"[0-9a-f][0-9a-f]/{'[0-9a-f]' * 32}.entry"
CHECKSUM_BYTES = 4

Tensors = dict[str, Tensor]


def get_default_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "track_transfer"


@dataclass(frozen=True)
class CacheEntry:
    """One file: a CRC-32, then safetensors. A damaged entry counts as a missing one."""

    path: Path

    @property
    def key(self) -> str:
        return self.path.stem

    def exists(self) -> bool:
        return self.path.exists()

    def read(self) -> Tensors | None:
        try:
            with self.path.open("rb", buffering=0) as file:
                checksum, body = file.read(CHECKSUM_BYTES), file.read()
            with suppress(OSError):  # The cache may be read-only.
                os.utime(self.path)  # Pruning goes by this time.
            return load(body) if checksum == _compute_checksum(body) else None
        except FileNotFoundError, SafetensorError:
            return None

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        body = serialize_tensors(tensors)
        for directory in reversed(self.path.parents[:3]):  # The cache, the kind and the key's prefix.
            directory.mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
        write_bytes(self.path, _compute_checksum(body) + body, FILE_MODE)

    def get_or_compute(self, compute: Callable[[], Tensors]) -> Tensors:
        """What the entry holds, computing and storing it first if need be."""
        tensors = self.read()
        if tensors is None:
            tensors = compute()
            self.write(tensors)
        return tensors


@dataclass(frozen=True)
class CacheUsage:
    entries: int
    bytes: int


@dataclass(frozen=True)
class Cache:
    directory: Path

    def get_entry(self, kind: str, *inputs: object) -> CacheEntry:
        """The entry for a result of this kind. `inputs` must name every content, setting and weight it depends on."""
        key = hash_values(kind, CACHE_VERSIONS.get(kind, 1), *inputs)
        return CacheEntry(self.directory / kind / key[:2] / f"{key}.entry")

    def remove_stale_files(self) -> None:
        remove_stale_temp_files(self.directory, "*/??")

    def restrict_permissions(self) -> None:
        """Make the entries that an earlier release wrote private. Directories with no entries keep their mode."""
        with suppress(OSError):  # The cache may not exist yet, or be read-only.
            children = list(self.directory.iterdir())
            kind_directories = [path for path in children if any(path.glob(ENTRY_PATTERN))]
            for directory in kind_directories:
                if directory.stat().st_mode & 0o077:
                    for path in directory.glob(ENTRY_PATTERN):
                        path.chmod(FILE_MODE)
                        path.parent.chmod(DIRECTORY_MODE)
                    directory.chmod(DIRECTORY_MODE)
            if len(kind_directories) == len(children):
                self.directory.chmod(DIRECTORY_MODE)

    def remove_kind(self, kind: str) -> None:
        """Delete the entries of one kind, and the directories that this empties. Other files are never touched."""
        remove_stale_temp_files(self.directory, f"{kind}/??")
        for path in list((self.directory / kind).glob(ENTRY_PATTERN)):
            path.unlink()
            with suppress(OSError):
                for directory in path.parents[:3]:
                    directory.rmdir()

    def get_usage(self) -> dict[str, CacheUsage]:
        """By kind of entry, the largest first."""
        sizes = defaultdict(list)
        for path, status in self._list_files():
            sizes[path.parts[-3]].append(status.st_size)
        return {
            kind: CacheUsage(len(sizes[kind]), sum(sizes[kind]))
            for kind in sorted(sizes, key=lambda kind: -sum(sizes[kind]))
        }

    def prune(self, max_bytes: float) -> None:
        """Delete the entries that have gone unused for longest, until the rest fit. Other files are never touched."""
        kept = 0
        for path, status in sorted(self._list_files(), key=lambda file: -file[1].st_mtime):
            kept += status.st_size
            if kept > max_bytes:
                path.unlink(missing_ok=True)

    def _list_files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.directory.glob(f"*/{ENTRY_PATTERN}"):
            with suppress(FileNotFoundError):  # Another command may be pruning.
                yield path, path.stat()


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """For us to write: safetensors' own writer hides a full disk in its error type, and ignores the umask."""
    return save(
        {name: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, value in tensors.items()}
    )


def _compute_checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(CHECKSUM_BYTES, "little")
