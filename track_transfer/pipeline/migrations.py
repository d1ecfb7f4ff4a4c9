"""Converting the content of a run.json that an earlier release wrote. The file changes only when the run is saved."""

import json
from pathlib import Path, PurePath
from typing import Any

from track_transfer.pipeline.stored_settings import DEFAULT_RECIPE, flatten_settings

# Maps the name of a setting in any earlier release to its name today, or to None if it was removed.
RENAMED_SETTINGS: dict[str, str | None] = {}

# Frozen: the defaults of the release that wrote format 1.
FORMAT_1_DEFAULTS_FILE = Path(__file__).with_name("format_1_defaults.json")

# How that release read tags.
FORMAT_1_TAG_OPTIONS = {
    "negative_tags": "none,nothing,background,negative,negatives",
    "untagged_tags": "?",
    "unlisted_images": "skip",
    "confidence_column": "none",
    "group_column": "none",
    "class_depth": 1,
}


def migrate_run_record(content: dict[str, Any]) -> dict[str, Any]:
    if content["format"] == 1:
        content = _migrate_format_1(content)
    renamed = {RENAMED_SETTINGS.get(name, name): value for name, value in content["settings"]["overrides"].items()}
    renamed.pop(None, None)
    return content | {"settings": content["settings"] | {"overrides": renamed}}


def _migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored every setting and absolute paths. Only its summaries record where the run itself was."""
    defaults = flatten_settings(json.loads(FORMAT_1_DEFAULTS_FILE.read_bytes()))
    overrides = {name: value for name, value in flatten_settings(content["config"]).items() if value != defaults[name]}
    if not content["config"]["masks"]["enabled"]:
        # Then that meant that the votes' modes are the boxes.
        overrides["candidates.enabled"] = False
    stages = content.get("stages", {})
    result_paths = (PurePath(stage["summary"].get("path", "")) for stage in stages.values())
    return {name: content.get(name) for name in ("images", "tags", "videos", "cache")} | {
        "format": 2,
        "directory": next((str(path.parent) for path in result_paths if path.is_absolute()), None),
        "class_names": [row["name"] for row in stages.get("mine", {}).get("summary", {}).get("classes", ())],
        "tag_options": FORMAT_1_TAG_OPTIONS,
        "settings": {"recipe": DEFAULT_RECIPE, "overrides": overrides},
        "stages": {name: stage | {"version": 1} for name, stage in stages.items()},
    }
