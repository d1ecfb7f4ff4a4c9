"""Runs and detectors of format 2 give the results that they gave when they were written."""

import shutil
from pathlib import Path

import pytest
from test_format_1 import FIXTURES as INPUTS
from test_format_1 import assert_detections_match, export_boxes, read_boxes, unpack_fixtures

import track_transfer as tt

FIXTURES = Path(__file__).parent / "format_2"


@pytest.fixture
def root(tmp_path):
    directory = shutil.copytree(
        INPUTS, tmp_path / "project", ignore=shutil.ignore_patterns("run", "expected", "detectors")
    )
    return unpack_fixtures(shutil.copytree(FIXTURES, directory, dirs_exist_ok=True))


def test_export_equals_stored_export(root):
    assert export_boxes(root) == read_boxes(*(FIXTURES / "expected").glob("instances_*.json"))


def test_detect_matches_stored_detections(root):
    tt.detect(root / "run", root / "images", out=root / "detections.json", device="cpu")

    assert_detections_match(read_boxes(root / "detections.json"), "ensemble", FIXTURES)
