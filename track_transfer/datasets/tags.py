"""Which image shows which classes, from any of the forms in which people keep that."""

import csv
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from track_transfer.datasets.annotations import FrameOrigin, RawAnnotationSet
from track_transfer.datasets.formats import read_dataset
from track_transfer.datasets.images import IMAGE_SUFFIXES
from track_transfer.datasets.limits import MAX_CLASSES
from track_transfer.datasets.names import (
    SIDECAR_SUFFIXES,
    NameIndex,
    format_examples,
    format_suggestion,
    has_suffix,
    list_files,
    match_class,
    natural_sort_key,
    normalize_name,
)
from track_transfer.datasets.tag_csv import read_tag_table
from track_transfer.datasets.tag_directories import read_directory_tags
from track_transfer.datasets.tag_names import UNTAGGED_MARK, TagRow, find_ambiguous_classes, interpret_tags
from track_transfer.datasets.tag_options import TagOptions
from track_transfer.errors import InputProblemsError
from track_transfer.utils.files import atomic_path

logger = logging.getLogger(__name__)

NAMED_SUBSETS = {
    "coco-moving": (
        *("airplane", "bear", "bicycle", "bird", "boat", "bus", "car", "cat", "cow"),
        *("dog", "elephant", "giraffe", "horse", "motorcycle", "train", "truck", "umbrella", "zebra"),
    ),
    "youtube-objects": ("aeroplane", "bird", "boat", "car", "cat", "cow", "dog", "horse", "motorbike", "train"),
}
UNLISTED_CAUSE = "not listed in the tags"
MAX_SUGGESTIONS = 5  # Each compares a name with every file's.


@dataclass(frozen=True)
class TaggedImage:
    """`labels` is empty for an image with none of the classes, and None for one that nobody has looked at.

    Images of one `group` stay on one side of a split.
    """

    name: str
    labels: frozenset[str] | None
    group: str = ""
    origin: FrameOrigin | None = None


@dataclass(frozen=True)
class TagTable:
    """Image names are relative to `root`. `other_classes` were in the tags, but not among those asked for.

    `description` says how the source was read, and `skipped` lists the unused files below `root` by cause.
    A name that starts with a key of `mounts` and a slash lies in that key's directory instead.
    """

    root: Path
    classes: tuple[str, ...]
    images: tuple[TaggedImage, ...]
    other_classes: tuple[str, ...] = ()
    description: str = field(default="", compare=False)
    skipped: Mapping[str, Sequence[str]] = field(default_factory=dict, compare=False)
    is_dataset: bool = field(default=False, compare=False)
    mounts: Mapping[str, Path] = field(default_factory=dict, compare=False)

    def get_path(self, name: str) -> Path:
        return resolve_image_path(name, self.root, self.mounts)

    def with_unlisted_images(self) -> TagTable:
        """The images that the source does not list, as untagged ones."""
        images = [*self.images, *(TaggedImage(name, None) for name in self.skipped.get(UNLISTED_CAUSE, ()))]
        return replace(
            self,
            images=tuple(sorted(images, key=lambda image: natural_sort_key(image.name))),
            skipped={cause: names for cause, names in self.skipped.items() if cause != UNLISTED_CAUSE},
        )


def resolve_image_path(name: str, root: Path, mounts: Mapping[str, Path]) -> Path:
    prefix, _, remainder = name.partition("/")
    return mounts[prefix] / remainder if prefix in mounts else root / name


def read_tags(
    images: Path,
    tags: Path | None,
    classes: Sequence[str] | None = None,
    options: TagOptions | None = None,
    require_classes: bool = True,
    excluded_directories: Sequence[Path] = (),
) -> TagTable:
    """Read a table or a COCO, VOC or YOLO dataset; without `tags`, the layout of `images` itself.

    `classes` keeps only some classes, or those of a named subset. Every problem is reported in one error.
    Without `require_classes`, the source may hold only negatives and untagged images.
    """
    _require_directory(images)
    options, source = options or TagOptions(), tags or images
    dataset = read_dataset(source, images, split="trainval", require_boxes=False)
    root = _resolve_image_directory(images, dataset) if dataset else images
    names, unsupported = _list_images(root, excluded_directories)
    index, problems = NameIndex(names, root.resolve().name), list[str]()
    if dataset:
        rows, description = (
            _read_dataset_rows(dataset, options, problems),
            f"the annotations in {source.absolute().name}",
        )
    elif tags:
        rows, problems, description = read_tag_table(tags, index, options)
    else:
        rows, description = read_directory_tags(root, names, options)

    spelling = canonicalize_labels(label for row in rows for label in row.labels or ())
    labels = _group_labels_by_image(rows, spelling, root, names, index, problems)
    present = sorted(set(spelling.values()))
    kept = select_classes(present, classes, problems) if classes and present else frozenset(present)
    if not dataset:  # A dataset declares its class names.
        problems += [f"{source}: {problem}" for problem in find_ambiguous_classes(present, options)]
    if require_classes and not present and not problems:
        problems.append(f"{source}: no image has a tag")
    if len(kept) > MAX_CLASSES:
        problems.append(f"{source}: {len(kept)} classes are more than the limit of {MAX_CLASSES}")
    if problems:
        raise InputProblemsError(problems)

    ordered = sorted(labels.items(), key=lambda item: natural_sort_key(item[0]))
    groups = {index.resolve_path(row.name)[0]: row.group for row in rows if row.group}
    tagged = tuple(
        TaggedImage(name, None if image_labels is None else image_labels & kept, groups.get(name, ""))
        for name, image_labels in ordered
    )
    skipped = {
        UNLISTED_CAUSE: [name for name in names if name not in labels],
        **unsupported,
    }
    other_classes = tuple(name for name in present if name not in kept)
    skipped = {cause: file_names for cause, file_names in skipped.items() if file_names}
    return TagTable(root, tuple(sorted(kept)), tagged, other_classes, description, skipped, dataset is not None)


def list_untagged_images(root: Path, excluded_directories: Sequence[Path] = ()) -> TagTable:
    """Every image below `root`, with no classes."""
    _require_directory(root)
    names, skipped = _list_images(root, excluded_directories)
    return TagTable(root, (), tuple(TaggedImage(name, None) for name in names), skipped=skipped)


def write_tags(path: Path, images: Iterable[TaggedImage]) -> None:
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["image", "labels"])
        for image in images:
            table.writerow([image.name, UNTAGGED_MARK if image.labels is None else ";".join(sorted(image.labels))])


def _require_directory(images: Path) -> None:
    if not images.is_dir():
        raise InputProblemsError([f"{images}: no such directory of images"])


def _list_images(root: Path, excluded_directories: Sequence[Path]) -> tuple[list[str], dict[str, list[str]]]:
    """The images' names, and the unsupported files as an entry of `TagTable.skipped`."""
    files = [name for name in list_files(root) if not any(map((root / name).is_relative_to, excluded_directories))]
    if not (names := [name for name in files if has_suffix(name, IMAGE_SUFFIXES)]):
        listing = f", only {format_examples(files)}" if files else ""
        raise InputProblemsError([f"{root}: holds no images of a supported type{listing}"])
    known_suffixes = IMAGE_SUFFIXES | SIDECAR_SUFFIXES
    unsupported = [name for name in files if not has_suffix(name, known_suffixes)]
    return names, {"not a supported image type": unsupported} if unsupported else {}


def _resolve_image_directory(images: Path, dataset: RawAnnotationSet) -> Path:
    """Narrow a whole VOC directory to its images, since it also holds masks with the same names."""
    if dataset.directory and any(images.samefile(parent) for parent in dataset.directory.absolute().parents):
        return dataset.directory
    return images


def _read_dataset_rows(dataset: RawAnnotationSet, options: TagOptions, problems: list[str]) -> list[TagRow]:
    """Only the classes are taken, never the boxes. Any object gives a tag, even a difficult one."""
    rows = []
    for image in dataset.images:
        minimum = options.min_confidence
        kept = [
            entry for entry in image.annotations if (entry.score > 0 if minimum is None else entry.score >= minimum)
        ]
        # A box around something called `empty` is an object, such as a parking space.
        boxed = frozenset(entry.class_name for entry in kept if entry.has_box and options.negative_tags is None)
        try:
            labels = interpret_tags({entry.class_name for entry in kept} - boxed, options)
            rows.append(TagRow(image.source, image.name, boxed.union(labels or ()) or labels))
        except ValueError as error:
            problems.append(f"{image.source}: {error}")
    return rows


def canonicalize_labels(labels: Iterable[str]) -> dict[str, str]:
    """Each label's class: the commonest of the spellings that differ only in case or spacing, lower case on a tie."""
    counts = Counter(labels)
    spellings = {normalize_name(label): label for label in sorted(counts, key=lambda label: (counts[label], label))}
    return {label: " ".join(spellings[normalize_name(label)].split()) for label in counts}


def _group_labels_by_image(
    rows: list[TagRow], spelling: dict[str, str], root: Path, names: list[str], index: NameIndex, problems: list[str]
) -> dict[str, frozenset[str] | None]:
    """Find each row's file, and join the rows of one file."""
    labels: dict[str, frozenset[str] | None] = {}
    for row in rows:
        match index.resolve_path(row.name):
            case []:
                hint = format_suggestion(row.name, names) if len(problems) < MAX_SUGGESTIONS else ""
                problems.append(f"{row.source}: there is no image '{row.name}' in {root}.{hint}")
            case [name] if name in labels and (labels[name] is None) != (row.labels is None):
                problems.append(f"{row.source}: '{row.name}' is marked ? in one row and as looked at in another")
            case [name] if row.labels is None:
                labels[name] = None
            case [name]:
                labels[name] = frozenset(spelling[label] for label in row.labels or ()).union(labels.get(name) or ())
            case [first, second, *_]:
                problems.append(
                    f"{row.source}: '{row.name}' could be '{first}' or '{second}'. Give its whole path; "
                    "if a table has it in two columns, pass --image-column 'DIRECTORY/FILE'."
                )
    for name, typed in index.find_collisions(row.name for row in rows).items():
        problems.append(f"{root / name}: matches several different paths in the tags: {format_examples(typed)}")
    return labels


def select_classes(present: list[str], requested: Sequence[str], problems: list[str]) -> frozenset[str]:
    kept = set()
    for request in requested:
        members = NAMED_SUBSETS.get(request, (request,))
        spellings = {member: match_class(member, present) for member in members}
        kept |= {name for name in spellings.values() if name}
        if not any(spellings.values()):
            problems.append(f"No image is tagged '{request}'.{format_suggestion(request, [*present, *NAMED_SUBSETS])}")
        elif absent := [member for member, name in spellings.items() if not name]:
            logger.warning("No image is tagged with these classes of %s: %s", request, ", ".join(absent))
    return frozenset(kept)
