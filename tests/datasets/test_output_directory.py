import json

import pytest

from track_transfer.datasets.output_directory import MANIFEST, replace_directory_contents, replace_file
from track_transfer.errors import InputProblemsError
from track_transfer.utils.files import hash_file


def write_directory(directory, command, name="a.jpg"):
    with replace_directory_contents(directory, as_input=command == "frames", command=command) as staging:
        (staging / name).write_text(command)


def write_file(path, command, text, inputs=()):
    with replace_file(path, command, inputs) as partial:
        partial.write_text(text)


@pytest.mark.parametrize(("first", "second"), [("export", "detect"), ("frames", "export")])
def test_output_of_another_command_is_not_replaced(tmp_path, first, second):
    write_directory(tmp_path, first)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputProblemsError, match=f"output of `tt {first}`"):
        write_directory(tmp_path, second)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("name", "command"), [("tags.csv", "frames"), ("data.yaml", "export"), ("b.jpg", "detect")])
def test_format_1_manifest_is_replaced_only_by_its_command(tmp_path, name, command):
    (tmp_path / name).write_text("old")
    (tmp_path / MANIFEST).write_text(json.dumps([[name, hash_file(tmp_path / name)]]))
    for other in {"frames", "export", "detect"} - {command}:
        with pytest.raises(InputProblemsError, match="output of"):
            write_directory(tmp_path, other)
    write_directory(tmp_path, command)
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["a.jpg"]


def test_file_is_replaced_only_if_unmodified_and_from_same_command(tmp_path):
    write_file(path := tmp_path / "a.json", "detect", "first")
    write_file(path, "detect", "second")
    with pytest.raises(InputProblemsError, match="did not write it"):
        write_file(path, "eval", "third")
    with pytest.raises(InputProblemsError, match="is an input"):
        write_file(path, "detect", "third", [path])
    assert path.read_text() == "second"
    with pytest.raises(InputProblemsError, match="edited"), replace_file(path, "detect") as partial:
        partial.write_text("third")
        path.write_text("edited while the command ran")
    assert path.read_text() == "edited while the command ran"
