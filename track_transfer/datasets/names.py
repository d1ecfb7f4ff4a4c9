"""Listing files, and matching the names that people type with the names on disk."""

import difflib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from track_transfer.utils.files import hash_values
from track_transfer.utils.skipped_inputs import skip_logger

MAX_EXAMPLES = 5
MAX_STEM_BYTES = 200  # File systems allow names of 255.
SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
# Annotations, metadata and notes that accompany images and videos. Other unused files are reported.
SIDECAR_SUFFIXES = frozenset(
    {".txt", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".names", ".data", ".cache", ".mat", ".npy", ".md"}
    | {".xmp", ".aae", ".thm", ".lrv", ".srt", ".vtt", ".db", ".ini", ".log"}
)
# Marks a directory of images that we made, so that it can lie among the images without being taken for more of them.
OUTPUT_MARKERS = ".track_transfer.output"
# PASCAL VOC and COCO spell the same classes differently, and both papers mix datasets of the two families.
VOC_TO_COCO = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
EXTERNAL_PATH = re.compile(r"[a-zA-Z][\w+.-]*:[/\\]|[/\\~]")  # A URL or an absolute path.
UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}(-|__)(?=[^/]+$)")  # Label Studio: `8f3a2b1c-a.jpg`.
EXPORT_SUFFIX = re.compile(r"_(\w{3,4})\.rf\.[0-9a-zA-Z]+(\.\w+)?$")  # Roboflow: `a_jpg.rf.<hash>.jpg`.


def normalize_name(name: str) -> str:
    """A name without what typing and file systems vary: letter case, spacing, and how accents are encoded."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Sorts `2.jpg` before `10.jpg`."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def match_class(name: str, classes: Collection[str]) -> str | None:
    """How `classes` spells this class, if it has it."""

    def simplify_name(text: str) -> str:
        letters = re.sub(r"[ _-]", "", normalize_name(text))
        return VOC_TO_COCO.get(letters, letters)

    if name in classes:
        return name
    return next(
        (known for key in (normalize_name, simplify_name) for known in classes if key(known) == key(name)), None
    )


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    spellings = {normalize_name(choice): choice for choice in choices}
    close = difflib.get_close_matches(normalize_name(name), spellings, n=1)
    return f" Did you mean '{spellings[close[0]]}'?" if close else ""


def format_examples(names: Sequence[str]) -> str:
    """The first few of `names`, and the count of the rest."""
    unlisted_count = len(names) - MAX_EXAMPLES
    return ", ".join(names[:MAX_EXAMPLES]) + (f" and {unlisted_count} more" if unlisted_count > 0 else "")


def make_unique_stems(names: Sequence[str]) -> dict[str, str]:
    """The names in an export: distinct, and without directories, spaces or dots, each of which breaks some reader."""

    def flatten_name(name: str) -> str:
        stem = re.sub(r"[^\w-]", "_", name.removesuffix(PurePosixPath(name).suffix))
        return stem.encode()[-MAX_STEM_BYTES:].decode(errors="ignore")

    stem_counts = Counter(normalize_name(flatten_name(name)) for name in names)
    return {
        name: flatten_name(name)
        + (f"-{hash_values(name)[:8]}" if stem_counts[normalize_name(flatten_name(name))] > 1 else "")
        for name in names
    }


def has_suffix(name: str, suffixes: Collection[str]) -> bool:
    return name[name.rfind(".") :].lower() in suffixes


def is_output_directory(directory: Path) -> bool:
    return os.path.lexists(directory / OUTPUT_MARKERS)


def list_files(root: Path, suffixes: Collection[str] | None = None) -> list[str]:
    """Posix names, in natural order, of the visible files below `root` that have one of `suffixes`, if given."""

    def walk(directory: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
        if (real := directory.resolve()) in ancestors:
            return
        try:
            entries = list(os.scandir(directory))
        except OSError as error:
            skip_logger.warning("Skipping the directory %s: %s", directory, error.strerror)
            return
        for entry in entries:
            if entry.name.startswith(".") or entry.name in SYSTEM_DIRECTORIES:
                continue
            path = directory / entry.name
            if re.search("[\udc80-\udcff]", entry.name):  # JSON and CSV cannot hold such a name.
                skip_logger.warning("Skipping %a: its name is not valid text. Rename it.", str(path))
            elif path.is_dir():
                if not is_output_directory(path):
                    yield from walk(path, f"{prefix}{entry.name}/", ancestors | {real})
            elif suffixes is None or has_suffix(entry.name, suffixes):
                yield prefix + entry.name

    return sorted(walk(root, "", frozenset()), key=natural_sort_key)


def match_listed_names[Entry](
    path: Path,
    entries: Iterable[tuple[str, str, Entry]],
    find_names: Callable[[str], list[str]],
    kind: str,
    problems: list[str],
) -> dict[str, Entry]:
    """Map the inputs' names to the entries of the user's file at `path`. `kind` is "images" or "videos".

    Each entry comes with its location, for messages, and its listed name. Ambiguous names are appended to `problems`.
    """
    matched, listed_names, unmatched = dict[str, Entry](), dict[str, str](), []
    for location, listed_name, entry in entries:
        match find_names(listed_name):
            case []:
                unmatched.append(listed_name)
            case [name] if name in matched:
                problems.append(f"{location}: '{listed_name}' and '{listed_names[name]}' both match '{name}'")
            case [name]:
                matched[name], listed_names[name] = entry, listed_name
            case [first, second, *_]:
                problems.append(f"{location}: '{listed_name}' could be '{first}' or '{second}'. Give its path.")
    if not matched and not problems:
        problems.append(f"{path}: lists none of the {kind}. It names: {format_examples(unmatched) or 'nothing'}")
    elif unmatched and not problems:
        skip_logger.warning(
            "%s: skipping the boxes of %s that are not inputs: %s", path, kind, format_examples(unmatched)
        )
    return matched


class NameIndex:
    """Finds which of some known files a typed name means. It never answers with a name that it was not given."""

    def __init__(self, names: Iterable[str], directory_name: str = "") -> None:
        self._names = dict.fromkeys(names)
        self._directory = f"/{normalize_name(directory_name)}/"

    def candidates(self, typed: str) -> list[str]:
        """The best matches: none if the file is unknown, several if the name is ambiguous."""
        if typed in self._names:
            return [typed]
        path = PurePosixPath(normalize_name(typed).replace("\\", "/")).as_posix()
        # People also give the path from further up, through the directory that the names are relative to.
        below_directory = f"/{path}".rpartition(self._directory)[2].lstrip("/")
        return next(
            (
                matches
                for key in (path, below_directory)
                for table in self._lookup_tables
                if (matches := table.get(key))
            ),
            [],
        )

    def resolve_path(self, typed: str) -> list[str]:
        """Like `candidates`, but `typed` may also be a URL or a storage path that ends in a known name."""
        if direct := self.candidates(typed):
            return direct
        path = typed.replace("\\", "/")
        is_external = bool(EXTERNAL_PATH.match(path))
        if is_external:  # Label Studio serves local files as `/data/local-files/?d=<path>`.
            path = path.replace("?d=", "").partition("?")[0]
        spellings = [path, unquote(path) if is_external else path]
        spellings += [UPLOAD_PREFIX.sub("", spellings[-1]), EXPORT_SUFFIX.sub(r".\1", spellings[-1])]
        whole, stems, tails = self._lookup_tables
        for spelling in dict.fromkeys(spellings):
            parts = PurePosixPath(normalize_name(spelling)).parts
            for start in range(len(parts)):
                key = "/".join(parts[start:])
                if matches := whole.get(key) or stems.get(key):
                    return matches
                # `night/a.jpg` is never `day/a.jpg`, but the directories of an upload say nothing of the local ones.
                is_free = start == 0 or (is_external and parts[start - 1] not in self._directory_names)
                if is_free and (matches := tails.get(key)):
                    return matches
        return []

    def find_collisions(self, typed_names: Iterable[str]) -> dict[str, list[str]]:
        """The known names to which `resolve_path` maps the paths of different files, each with those paths."""
        paths = defaultdict[str, dict[str, str]](dict)
        for typed in dict.fromkeys(typed_names):
            if len(matches := self.resolve_path(typed)) == 1:
                is_direct = bool(self.candidates(typed))
                key = "" if is_direct else normalize_name(typed.partition("?")[0] if "://" in typed else typed)
                paths[matches[0]].setdefault(key, typed)
        return {name: list(spellings.values()) for name, spellings in paths.items() if len(spellings) > 1}

    @cached_property
    def _directory_names(self) -> set[str]:
        return {part for name in self._names for part in normalize_name(name).split("/")[:-1]}

    @cached_property
    def _lookup_tables(self) -> list[dict[str, list[str]]]:
        """Look-up tables, strictest first: by whole path, without the extension, then by the path's last parts."""
        whole, stems, tails = (defaultdict[str, list[str]](list) for _ in range(3))
        for name in self._names:
            path = normalize_name(name)
            stem = path.rpartition(".")[0] or path
            whole[path].append(name)
            stems[stem].append(name)
            path_suffixes = {key[slash.end() :] for key in (path, stem) for slash in re.finditer("/", key)}
            # Spreadsheets turn the name 000012 into the number 12.
            numbers = {str(int(key)) for key in {stem, *path_suffixes} if key.isdecimal()}
            for key in path_suffixes | numbers:
                tails[key].append(name)
        return [whole, stems, tails]
