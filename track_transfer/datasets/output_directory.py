"""Replacing outputs: only files that the same command wrote, that are unmodified, and that are not its inputs."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from filelock import FileLock
from pydantic import BaseModel, TypeAdapter, ValidationError

from track_transfer.datasets.names import OUTPUT_MARKERS
from track_transfer.datasets.text_files import read_text
from track_transfer.errors import InputProblemsError
from track_transfer.utils.files import atomic_path, hash_file, write_text

MANIFEST, STAGING, LOCK = ".track_transfer.json", ".track_transfer.partial", ".track_transfer.lock"
FileDigests = list[tuple[str, str]]  # Each file's name and digest, in the order in which they were committed.
# A manifest of format 1 is a bare file list. The first of these names in it identifies the command.
COMMAND_OF_INDEX_FILE = {
    "truth.json": "demo",
    "tags.csv": "frames",
    "detector.onnx": "export --format onnx",
    "annotations/instances_train.json": "export",
    "data.yaml": "export",
    "ImageSets/Main/train.txt": "export",
}


class _Manifest(BaseModel):
    command: str
    files: FileDigests


@contextmanager
def replace_directory_contents(
    directory: Path, last: Sequence[str] = (), as_input: bool = True, *, command: str = "", inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """A hidden staging directory. If the block succeeds, its files replace those that `command` wrote before.

    The files named in `last` tell readers that the rest is there, so they are the first to go and the last to arrive.
    Without `as_input`, searches for images and videos skip the directory. None of the `inputs` files is replaced.
    """
    command = command or _infer_command(last)
    has_manifest = (directory / MANIFEST).is_file()
    if directory.is_file() or (not has_manifest and any(not path.name.startswith(".") for path in directory.glob("*"))):
        raise InputProblemsError([f"{directory}: already holds other files. Choose a new or empty directory."])
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / LOCK):
        old = _read_managed_files(directory, command)
        _reject_inputs([directory / name for name, _ in old], inputs)
        _reject_unmanaged_files(directory, [name for name, _ in old], old)
        staging = directory / STAGING
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            names = {path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()}
            ordered = [*sorted(names.difference(last)), *(name for name in last if name in names)]
            _reject_unmanaged_files(directory, list({*names, *(name for name, _ in old)}), old)
            if not as_input:
                (directory / OUTPUT_MARKERS).touch()
            _commit_staged_files(directory, command, old, [(name, hash_file(staging / name)) for name in ordered])
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def replace_file(path: Path, command: str, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """A temporary path that replaces `path` if the block succeeds. A hidden manifest beside it records the digest."""
    manifest_path = path.with_name(f".{path.name}{MANIFEST}")

    def require_replaceable() -> FileDigests:
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return []
        manifest = _read_manifest(manifest_path) if path.is_file() else None
        if manifest and manifest.command == command and (entry := (path.name, hash_file(path))) in manifest.files:
            return [entry]
        cause = f"`tt {command}` did not write it, or it was edited since"
        raise InputProblemsError([f"{path} exists, and {cause}. Move it away, or choose another name."])

    _reject_inputs([path], inputs)
    require_replaceable()
    with atomic_path(path) as partial:
        yield partial
        # Both digests are on record, so that a kill before the rename leaves a replaceable file.
        _write_manifest(manifest_path, command, [*require_replaceable(), (path.name, hash_file(partial))])


def _infer_command(names: Sequence[str]) -> str:
    return next((command for name, command in COMMAND_OF_INDEX_FILE.items() if name in names), "detect")


def _read_manifest(path: Path) -> _Manifest | None:
    if not path.is_file():
        return None
    try:
        content = TypeAdapter[_Manifest | FileDigests](_Manifest | FileDigests).validate_json(read_text(path))
    except ValidationError:
        raise InputProblemsError([f"{path}: damaged. Choose another output path or directory."]) from None
    if isinstance(content, _Manifest):
        return content
    return _Manifest(command=_infer_command([name for name, _ in content]), files=content)


def _write_manifest(path: Path, command: str, files: FileDigests) -> None:
    write_text(path, _Manifest(command=command, files=files).model_dump_json())


def _read_managed_files(directory: Path, command: str) -> FileDigests:
    if (manifest := _read_manifest(directory / MANIFEST)) is None:
        return []
    if manifest.command != command and any((directory / name).exists() for name, _ in manifest.files):
        raise InputProblemsError(
            [f"{directory}: holds the output of `tt {manifest.command}`. Choose a new or empty directory."]
        )
    if any(Path(name).anchor or ".." in Path(name).parts for name, _ in manifest.files):
        raise InputProblemsError([f"{directory / MANIFEST}: lists files outside its directory. Choose another one."])
    return manifest.files


def _reject_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    existing = {path.resolve() for path in outputs if path.exists()}
    if existing and (shared := next((path for path in inputs if path.resolve() in existing), None)):
        raise InputProblemsError(
            [f"{shared}: is an input, which the output would replace. Choose another output path."]
        )


def _reject_unmanaged_files(directory: Path, names: list[str], files: FileDigests) -> None:
    managed = set(files)
    unmanaged = [
        name for name in names if (directory / name).is_file() and (name, hash_file(directory / name)) not in managed
    ]
    if unmanaged:
        advice = "was added or edited since the directory was written. Move it away, or choose another directory."
        raise InputProblemsError([f"{directory / name}: {advice}" for name in sorted(unmanaged)])


def _commit_staged_files(directory: Path, command: str, old: FileDigests, new: FileDigests) -> None:
    # Both sets are on record while they are mixed, so that the next attempt can clean up after a kill.
    _write_manifest(directory / MANIFEST, command, old + new)
    for name, _ in reversed(old):
        (directory / name).unlink(missing_ok=True)
    for parent in sorted({parent for name, _ in old for parent in PurePosixPath(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # It stays if the user keeps something in it.
            (directory / parent).rmdir()
    for name, _ in new:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / STAGING / name).replace(directory / name)
    _write_manifest(directory / MANIFEST, command, new)
