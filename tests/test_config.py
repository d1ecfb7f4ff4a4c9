import subprocess
import sys
from pathlib import Path

import pytest

from track_transfer import Config, TrackTransferError
from track_transfer.config import RECIPES


def test_overrides_are_parsed_and_typed():
    config = Config().with_overrides(
        ["masks.zoom=false", "training.learning_rate=1e-4", "mining.max_seeds=null", "seed=3"]
    )
    assert (config.masks.zoom, config.training.learning_rate, config.mining.max_seeds, config.seed) == (
        False,
        1e-4,
        None,
        3,
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mining.cluster=3", "Did you mean 'mining.clusters'"),
        ("minign.clusters=3", "Did you mean 'mining.clusters'"),
        ("frame_stride=3", "Did you mean 'tracking.frame_stride'"),
        ("mining.clusters=many", "mining.clusters: Input should be a valid integer"),
        ("masks.threshold=2", "masks.threshold: .* less than or equal to 1"),
        ("masks.threshold", "section.key=value"),
    ],
)
def test_invalid_override_raises_actionable_error(override, message):
    with pytest.raises(TrackTransferError, match=message):
        Config().with_overrides([override])


def test_recipe_file_errors_are_aggregated(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("masks:\n  treshold: 0.4\nvotng:\n  modes: 2\n")
    with pytest.raises(TrackTransferError, match=r"(?s)'masks.threshold'.*'voting'"):
        Config.load(path)


def test_recipe_with_windows_encoding_parses_identically(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes(b"\xef\xbb\xbfmasks:\r\n  threshold: 0.4\r\n")
    assert Config.load(path) == Config().with_overrides({"masks.threshold": 0.4})


def test_bundled_recipes_load_by_name():
    assert Config.load("default") == Config()
    assert all(Config.load(path.stem) == Config.load(path) for path in RECIPES.glob("*.yaml"))
    with pytest.raises(TrackTransferError, match="one of the recipes: default, motion_wsod"):
        Config.load("defualt")


def test_settings_page_is_up_to_date():
    root = Path(__file__).parents[1]
    page = subprocess.check_output([sys.executable, root / "tools/settings_page.py"], text=True)
    assert (root / "docs/settings.md").read_text() == page


def test_numeric_class_names_are_preserved_as_strings():
    assert Config().with_overrides(["data.classes=[007, 1, no]"]).data.classes == ("007", "1", "no")
