"""Prints docs/settings.md from the settings' own descriptions."""

import json
from fnmatch import fnmatch
from itertools import filterfalse

from pydantic import BaseModel

from track_transfer import Config

INTRODUCTION = """\
# Settings

`--config NAME|FILE` picks a recipe, and `--set section.key=value` changes one setting. A recipe is a YAML file that
lists what differs from the defaults below; those in `configs/` are known by name. In Python, pass `config=` (a name,
a path or a `Config`) and `settings=` (such strings, or a dictionary).

A new run starts from the recipe. Every command on an existing run starts from its stored settings.
Changing a setting makes its stage run again, and those after it. `detector.enlarge` only updates the saved detector.

| stage | sections |
|---|---|
| mine | `seed`, `data`, `features`, `proposals`, `mining` |
| transfer | `tracking`, `matching`, `voting`, `candidates`, `masks` |
| train | all the others |

`python tools/settings_page.py > docs/settings.md` writes this page.
"""
PAPER_INTRODUCTION = """
## Settings of the papers' recipes

These select or tune methods that only the [published recipes](papers.md) use.
"""
TABLE_HEADER = "| setting | default | meaning |\n|---|---|---|"
PAPER_SETTINGS = (
    "features.conv_stride",
    "features.regions",
    "features.warp_side",
    "proposals.method",
    "proposals.long_side",
    "mining.descriptor",
    "mining.pool5_dimensions",
    "mining.proposals",
    "tracking.method",
    "matching.pyramid_side",
    "matching.earlier_stage",
    "voting.bandwidth_unit",
    "voting.candidates",
    "voting.validation_frames",
    "detector.dense",
    "detector.region_features",
    "detector.frozen_below_stride",
    "detector.scales",
    "mist.pretrained",
    "mist.relative_scores",
    "rcnn.*",
    "training.milestones",
)


def format_setting_rows(section: BaseModel, prefix: str = "") -> list[str]:
    lines = []
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            lines += format_setting_rows(value, f"{name}.")
            continue
        choices = [f"`{choice}`" for choice in getattr(field.annotation, "__args__", ()) if isinstance(choice, str)]
        meaning = " ".join((field.description or "").split()) + (f" One of {', '.join(choices)}." if choices else "")
        lines.append(f"| `{prefix}{name}` | `{json.dumps(value).strip(chr(34))}` | {meaning} |")
    return lines


def is_paper_row(row: str) -> bool:
    return any(fnmatch(row.split("`")[1], pattern) for pattern in PAPER_SETTINGS)


if __name__ == "__main__":
    rows = format_setting_rows(Config())
    print(INTRODUCTION, TABLE_HEADER, *filterfalse(is_paper_row, rows), sep="\n")
    print(PAPER_INTRODUCTION, TABLE_HEADER, *filter(is_paper_row, rows), sep="\n")
