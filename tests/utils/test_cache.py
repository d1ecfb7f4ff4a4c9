import os
import stat

import pytest
import torch

import track_transfer as tt
from track_transfer.cli import main
from track_transfer.utils.cache import CACHE_VERSIONS, Cache


@pytest.fixture
def entries(tmp_path):
    """Three of 4 kB, the oldest first."""
    entries = [Cache(tmp_path).get_entry(kind, age) for age, kind in enumerate(["photos", "photos", "clips"])]
    for age, entry in enumerate(entries):
        entry.write({"values": torch.zeros(1000)})
        os.utime(entry.path, (age, age))
    return entries


def test_cache_command_counts_entries_per_type(entries, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["cache", str(tmp_path)])
    rows = [row.split()[:2] for row in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [["photos", "2"], ["clips", "1"], ["all", "3"]]
    assert tt.cache(tmp_path)["clips"].bytes == entries[2].path.stat().st_size


def test_pruning_keeps_most_recently_used_entries(entries, tmp_path):
    entries[0].read()
    tt.cache(tmp_path, max_gb=9000e-9)
    assert [entry.exists() for entry in entries] == [True, False, True]


def test_pruning_ignores_non_cache_files(entries, tmp_path):
    (user_file := entries[0].path.with_name("diary.entry")).write_text("mine")
    assert tt.cache(tmp_path, max_gb=0) == {}
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [user_file]


def test_missing_cache_directory_raises_error(tmp_path):
    with pytest.raises(tt.TrackTransferError, match="not a directory"):
        tt.cache(tmp_path / "nowhere")


def get_modes(directory):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (directory, *directory.rglob("*"))}


def test_new_cache_is_private(tmp_path):
    Cache(tmp_path / "cache").get_entry("photos", 1).write({})
    assert get_modes(tmp_path / "cache") == {(True, 0o700), (False, 0o600)}


def test_existing_cache_is_made_private_but_other_directories_are_not(entries, tmp_path):
    for path in tmp_path, *tmp_path.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    (tmp_path / "public").mkdir()
    (tmp_path / "public").chmod(0o755)
    tt.cache(tmp_path)
    assert get_modes(tmp_path / "photos") == get_modes(tmp_path / "clips") == {(True, 0o700), (False, 0o600)}
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, tmp_path / "public")] == [0o755, 0o755]


def test_version_change_invalidates_only_its_kind(entries, tmp_path, monkeypatch):
    monkeypatch.setitem(CACHE_VERSIONS, "clips", CACHE_VERSIONS["clips"] + 1)
    assert [Cache(tmp_path).get_entry(*key).exists() for key in [("photos", 0), ("clips", 2)]] == [True, False]
