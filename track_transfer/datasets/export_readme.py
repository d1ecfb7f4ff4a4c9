"""The README of an export."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version

from track_transfer.datasets.export_layouts import ExportLayout, Splits


def format_readme(
    splits: Splits, layout: ExportLayout, settings: Mapping[str, object], ratings: Mapping[str, str], mask_count: int
) -> str:
    """Markdown. `ratings` maps class names to quality ratings."""
    box_counts = [
        Counter(index for image in split.images for index in image.detections.classes.tolist())
        for split in splits.values()
    ]
    rows = [
        ["Class", *(f"Boxes in {split}" for split in splits), "Quality"],
        ["---"] * (len(splits) + 2),
        *(
            [_escape_markdown(name), *(str(counts[index]) for counts in box_counts), ratings.get(name, "not assessed")]
            for index, name in enumerate(splits["train"].classes)
        ),
    ]
    origin = "A user checked some boxes; the others are" if splits["train"].checked else "The boxes are"
    image_counts = " and ".join(f"{len(split.images)} in {name}" for name, split in splits.items())
    paragraphs = [
        "# Object detection dataset",
        f"Written by track_transfer {version('track-transfer')}. {origin} model-labelled.",
        f"Images: {image_counts}." + (f" Boxes with a mask: {mask_count}." if mask_count else ""),
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        "## Settings",
        "\n".join(f"    {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()),
        "## Loading",
        "After `pip install supervision`, in this directory:",
        f"```python\nfrom supervision import DetectionDataset\n\ndataset = {layout.loader}\n```",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(text.split()))
