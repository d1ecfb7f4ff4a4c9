"""The arguments and options that several commands share."""

from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Images = Annotated[Path, Argument(metavar="IMAGES", help="Directory of images.")]
OptionalImages = Annotated[
    Path | None, Argument(metavar="IMAGES", help="Directory of images. Left out, they are frames of the videos.")
]
RunDirectory = Annotated[Path, Argument(metavar="RUN", help="Run directory.")]
VideosArgument = Annotated[Path, Argument(metavar="VIDEOS", help="A video, or a directory of videos.")]
NewRun = Annotated[Path, Option("--out", metavar="RUN", help="Run directory to write.")]
Tags = Annotated[Path | None, Option(help="Tags or intervals. Left out, each directory is a class.")]
ImageColumn = Annotated[
    str | None,
    Option(
        help="The table's column of image names. Join a directory column and a file column with a slash: 'folder/file'."
    ),
]
TagColumn = Annotated[str | None, Option(help="The table's column of tags, or several joined by commas.")]
TagSeparator = Annotated[
    str | None,
    Option(
        help="What separates the tags in a cell: a character, 'space', or 'none' to take each cell as one class name."
    ),
]
ConfidenceColumn = Annotated[
    str | None,
    Option(
        help="The table's column of confidences or counts, where 0 means that the tag is absent; 'none' ignores all."
    ),
]
MinConfidence = Annotated[float | None, Option(help="A tag whose confidence is lower than this counts as absent.")]
NegativeTags = Annotated[
    str | None,
    Option(help="The tags or directory names that mean no object, joined by commas. Replaces the built-in list."),
]
UntaggedTags = Annotated[
    str | None,
    Option(
        help="The tags or directory names that mean untagged, besides ?, joined by commas. Replaces the built-in list."
    ),
]
UnlistedImages = Annotated[
    str | None,
    Option(
        metavar="label|skip",
        help="'label' or 'skip' the images that the tags do not list. Default: label for a table, skip for a dataset.",
    ),
]
ClassDepth = Annotated[
    int | None,
    Option(help="Without --tags: the level of the directories that name the classes; 1 is directly below IMAGES."),
]
GroupColumn = Annotated[
    str | None,
    Option(help="The table's column of patients, sites or cameras, each of which stays in one split. Default: group."),
]
Fps = Annotated[
    float | None,
    Option(metavar="N", help="Without IMAGES: frames a second to sample. Default: 1, or more in a short video."),
]
Gaps = Annotated[
    str | None, Option(metavar="negative|unknown", help="The time between a video's intervals. Default: negative.")
]
TimeUnit = Annotated[
    str | None,
    Option(metavar="seconds|milliseconds|frames", help="Of the intervals. Default: by the titles, or else seconds."),
]
Boxes = Annotated[Path | None, Option(help="Your own boxes on some of the images, as a COCO, YOLO or VOC dataset.")]
PartialBoxes = Annotated[
    bool | None,
    Option("--partial-boxes/--complete-boxes", help="Whether the images in --boxes may show objects with no box."),
]
Videos = Annotated[Path | None, Option(help="Directory with a directory of videos for each class.")]
Tracks = Annotated[Path | None, Option(metavar="FILE", help="Your own tracks, in the format of tracks.json.")]
Proposals = Annotated[Path | None, Option(metavar="FILE", help="Your own class-agnostic proposals, as COCO boxes.")]
Recipe = Annotated[str, Option("--config", metavar="NAME|FILE", help="Recipe.")]
NewRecipe = Annotated[
    str | None, Option("--config", metavar="NAME|FILE", help="Recipe. Replaces the run's stored settings.")
]
Settings = Annotated[list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="Change one setting.")]
Replace = Annotated[bool, Option("--replace", help="Drop the inputs and settings that an existing RUN has stored.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print what was parsed from the inputs, and stop.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. Default: cuda if present, or else cpu.")]
CacheDirectory = Annotated[Path | None, Option(help="Feature cache. Default: ~/.cache/track_transfer.")]
Cluster = Annotated[str | None, Option(metavar="ADDRESS", help="Spread the work over this Ray cluster.")]

# The fields of `TagOptions`.
TAG_OPTIONS: dict[str, object] = {
    "image_column": ImageColumn,
    "tag_column": TagColumn,
    "tag_separator": TagSeparator,
    "confidence_column": ConfidenceColumn,
    "min_confidence": MinConfidence,
    "negative_tags": NegativeTags,
    "untagged_tags": UntaggedTags,
    "unlisted_images": UnlistedImages,
    "class_depth": ClassDepth,
    "group_column": GroupColumn,
    "fps": Fps,
    "gaps": Gaps,
    "time_unit": TimeUnit,
}


def append_options[Command: Callable[..., None]](
    command: Command, options: Mapping[str, object], default: object
) -> Command:
    """Make Typer pass `options`, by name and annotation, to the `**` parameter of `command`."""
    command_parameters = [
        parameter for parameter in signature(command).parameters.values() if parameter.kind != Parameter.VAR_KEYWORD
    ]
    added = [Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=options[name]) for name in options]
    vars(command)["__signature__"] = Signature([*command_parameters, *added])
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*command_parameters, *added)}
    return command


def add_tag_options[Command: Callable[..., None]](command: Command) -> Command:
    return append_options(command, TAG_OPTIONS, None)
