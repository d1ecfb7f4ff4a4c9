"""Tags from a directory for each class, possibly below a directory for each split."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from track_transfer.datasets.names import format_examples, normalize_name
from track_transfer.datasets.tag_names import TagRow, interpret_tags, is_negative_tag, is_untagged_tag, split_tags
from track_transfer.datasets.tag_options import TagOptions
from track_transfer.errors import InputProblemsError
from track_transfer.utils.files import hash_file

SPLIT_NAME = re.compile(
    r"(seg[ _-])?(train|training|trainval|val|valid|validation|test|testing|dev|eval|evaluation|holdout|fold|split)"
    r"[ _-]?(\d*|set|data|images)"
)
DATASET_DIRECTORY_NAME = re.compile(r"(jpeg)?images|imgs?|labels|masks|annotations")


def read_directory_tags(root: Path, names: list[str], options: TagOptions) -> tuple[list[TagRow], str]:
    """A row for each of `names`, and a description of the layout. Images above the class directories are untagged."""
    directories = {name: tuple(name.split("/")[:-1]) for name in names}
    depth = options.class_depth or _infer_class_depth(root, set(directories.values()), options)
    class_directories = {name: parts[depth - 1] for name, parts in directories.items() if len(parts) >= depth}
    if not class_directories:
        raise InputProblemsError([f"{root}: no tags. Pass --tags, or put each class in its own directory."])
    # An image with two classes gets copied into both directories, and must not be a negative for either.
    byte_counts = {name: (root / name).stat().st_size for name in class_directories if (root / name).is_file()}
    frequencies = Counter(byte_counts.values())
    digests = {
        name: _hash_or_name(root, name) for name, count in byte_counts.items() if count and frequencies[count] > 1
    }
    tags = defaultdict[str, set[str]](set)
    for name, directory in class_directories.items():
        tags[digests.get(name, name)].update(split_tags(directory, options.tag_separator or "none"))
    rows = []
    for name in names:
        try:
            labels = interpret_tags(tags[digests.get(name, name)], options) if name in class_directories else None
        except ValueError as error:
            raise InputProblemsError([f"{root / name}: {error}"]) from None
        rows.append(TagRow(str(root), name, labels))
    return rows, f"the directory names in {root.resolve().name}/{'*/' * (depth - 1)}<class>/"


def _hash_or_name(root: Path, name: str) -> str:
    try:
        return hash_file(root / name)
    except OSError:  # Reported when the image is decoded.
        return name


def _infer_class_depth(root: Path, directories: set[tuple[str, ...]], options: TagOptions) -> int:
    """The first level whose directories are not splits. `directories` holds the parts of each image's directory."""
    for index in range(max(map(len, directories))):
        children = defaultdict[str, set[str]](set)  # An image directly in a directory adds the child ''.
        for parts in directories:
            if len(parts) > index:
                children[parts[index]].add(parts[index + 1] if len(parts) > index + 1 else "")
        level = sorted(name for name in children if not is_untagged_tag(name, options))
        splits = [name for name in level if SPLIT_NAME.fullmatch(normalize_name(name))]
        # `train` is also a vehicle, unless it is alone with class directories in it.
        if list(map(normalize_name, splits)) == ["train"] and (len(level) > 1 or "" in children[splits[0]]):
            splits = []
        others = [name for name in level if name not in splits]
        if splits and not others:
            continue
        if cause := _find_ambiguity(splits, {name: children[name] for name in others}, options):
            raise InputProblemsError(
                [
                    f"{root}: {cause}. Pass --tags, or --class-depth with the level of the class directories: "
                    f"{index + 1} for {format_examples(level)}; {index + 2} for the directories in them."
                ]
            )
        return index + 1
    return max(map(len, directories)) + 1


def _find_ambiguity(splits: list[str], children: dict[str, set[str]], options: TagOptions) -> str | None:
    """Why the keys of `children`, with their subdirectories, may not be the classes."""
    if splits:
        return f"{format_examples(splits)} could be splits or classes"
    if generic := [name for name in children if DATASET_DIRECTORY_NAME.fullmatch(normalize_name(name))]:
        return f"'{generic[0]}' does not look like a class, and there is no data.yaml, COCO or VOC file"
    # Dates, cards and splits are usual below a class.
    counts = Counter(
        child
        for child_names in children.values()
        for child in set(map(normalize_name, child_names))
        if child and not re.search(r"\d", child) and not SPLIT_NAME.fullmatch(child)
    )
    repeated = sorted(child for child, count in counts.items() if count > 1 or len(children) == 1)
    has_only_subdirectories = not any("" in child_names for child_names in children.values())
    has_negatives = any(is_negative_tag(name, options) for name in children)
    if len(repeated) > (len(children) == 1) and has_only_subdirectories and not has_negatives:
        return f"the classes could be {format_examples(sorted(children))}, or {format_examples(repeated)}"
    return None
