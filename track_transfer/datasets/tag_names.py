"""What a tag means: a class, no object, or not looked at; and which class names are probably misread."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import NamedTuple

from track_transfer.datasets.names import format_examples, normalize_name
from track_transfer.datasets.tag_options import TagOptions

UNTAGGED_MARK = "?"
NEGATIVE_TAGS = frozenset(
    {"none", "nothing", "nothing here", "background", "negative", "negatives", "empty", "blank", "absent"}
    | {"no object", "no objects", "no animal", "no animals", "no detection", "no finding", "false trigger"}
)
UNTAGGED_TAGS = frozenset(
    {UNTAGGED_MARK, "unknown", "unidentified", "unlabeled", "unlabelled", "untagged", "unsorted", "unclassified"}
)
MISSING_VALUES = frozenset({"na", "n/a", "#n/a", "nan", "null", "<na>"})
SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
WORD_SEPARATOR = re.compile(r" and |[ +&/_,;|:-]+")
SCORE_SUFFIX = re.compile(r"[:=( ]([01]\.\d+|\d+(\.\d+)?%)\)?$")
NEGATION = re.compile(r"(?:no|not|non|without) (.+)")
# An apostrophe inside a name and a qualifier in parentheses are ordinary: "Grevy's zebra", "bat (animal)".
PLAIN_NAME = re.compile(r"""(?!['(])(?:[^\[\]{}()"“”]|\([^\[\]{}()"]*\))+(?<!')""")


class TagRow(NamedTuple):
    """One statement about an image, whose `name` is as typed. `source` is the location to name in a message."""

    source: str
    name: str
    labels: frozenset[str] | None
    group: str = ""


def is_negative_tag(tag: str, options: TagOptions) -> bool:
    key = _normalize_tag(tag)
    if options.negative_tags is None:
        return not key or key in NEGATIVE_TAGS
    return not key or key in map(_normalize_tag, options.negative_tags.split(","))


def is_untagged_tag(tag: str, options: TagOptions) -> bool:
    if options.untagged_tags is None:
        return _normalize_tag(tag) in UNTAGGED_TAGS
    return _normalize_tag(tag) in {UNTAGGED_MARK, *map(_normalize_tag, options.untagged_tags.split(","))}


def split_tags(text: str, separator: str) -> list[str]:
    """`separator` is a value of `TagOptions.tag_separator`."""
    if separator == "none":
        return [text]
    return text.split(None if separator == "space" else separator)


def interpret_tags(tags: Iterable[str], options: TagOptions) -> frozenset[str] | None:
    """The classes among one image's `tags`, or None if it is untagged. Raises ValueError for a tag that is unclear."""
    labels = {tag.strip() for tag in tags if not is_negative_tag(tag, options)}
    for label in sorted(labels):
        if normalize_name(label) in MISSING_VALUES or SPREADSHEET_ERROR.fullmatch(label):
            raise ValueError(
                f"'{label}' is unclear. Put ? for not looked at, or pass --negative-tags '{label}' for no object."
            )
        if any(unicodedata.category(character) == "Cc" for character in label):
            raise ValueError(f"a tag holds an invisible control character: {label!r}")
    classes = frozenset(label for label in labels if not is_untagged_tag(label, options))
    if classes and any(UNTAGGED_MARK in label for label in labels):
        raise ValueError("? means that the image was not looked at, so it cannot stand beside a tag")
    return None if labels and not classes else classes


def find_ambiguous_classes(classes: Collection[str], options: TagOptions) -> list[str]:
    """A message for each sign that typed class names are not what the user means, unless `options` settle it."""
    problems = []
    words = {name: tuple(filter(None, WORD_SEPARATOR.split(normalize_name(name)))) for name in sorted(classes)}
    keys = {" ".join(parts) for parts in words.values()}
    negations = [name for name, parts in words.items() if (m := NEGATION.fullmatch(" ".join(parts))) and m[1] in keys]
    if {"yes", "no"} <= keys or {"true", "false"} <= keys:
        negations += [name for name, parts in words.items() if parts in {("no",), ("false",)}]
    if negations and options.negative_tags is None:
        problems.append(
            f"these tags could be classes or mean no object: {format_examples(negations)}. "
            "List the tags that mean no object in --negative-tags, or pass --negative-tags none."
        )
    if options.tag_separator:
        return problems
    advice = "Pass --tag-separator with the separator (such as 'space'), or with 'none' if these are class names."
    if quoted := [name for name in words if not PLAIN_NAME.fullmatch(name)]:
        problems.append(f"these tags hold brackets or quotation marks: {format_examples(quoted)}. {advice}")
    if scored := [name for name in words if SCORE_SUFFIX.search(name)]:
        problems.append(
            f"these tags end in a confidence: {format_examples(scored)}. Put it in a column of its own, "
            "or pass --tag-separator if these are class names."
        )
    compounds = {name: parts for name, parts in words.items() if len(parts) > 1}
    vocabulary = {word for parts in compounds.values() for word in parts}
    # Numbered names, such as 'type 1 a', are not combinations of tags.
    if len(set(compounds.values())) <= len(vocabulary) or any(map(str.isdecimal, vocabulary)):
        compounds = {name: parts for name, parts in compounds.items() if _is_concatenation(parts, keys)}
    if compounds:
        problems.append(
            "these tags seem to be several tags joined by spaces or another separator: "
            f"{format_examples([repr(name) for name in compounds])}. {advice}"
        )
    return problems


def _is_concatenation(words: tuple[str, ...], keys: Collection[str]) -> bool:
    """Whether `words` can be partitioned into two or more of the space-joined names in `keys`."""
    boundaries = {0}
    for end in range(1, len(words) + 1):
        if any(" ".join(words[start:end]) in keys for start in boundaries if end - start < len(words)):
            boundaries.add(end)
    return len(words) in boundaries


def _normalize_tag(tag: str) -> str:
    return normalize_name(re.sub("[_\\-\u2013\u2014]", " ", tag))
