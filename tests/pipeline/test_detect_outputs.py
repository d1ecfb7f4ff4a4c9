import csv
import json
import tracemalloc
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import track_transfer as tt
from track_transfer.cli import main
from track_transfer.datasets.coco import write_coco
from track_transfer.datasets.export import export_boxes
from track_transfer.structures.boxes import Detections

SECRET = "PRIVATE"


class BlobDetector:
    """Reports each bright blob once for each class, with the score 0.5."""

    classes, score_thresholds = ("=blob", "007"), (0.4, 0.6)
    image_side, batch_size = 96, 4

    def get_image_size(self, size):
        return size

    def __call__(self, images, min_score):
        return [self.detect_blobs(pixels) for pixels in images]

    def detect_blobs(self, pixels):
        boxes = torch.tensor(cv2.connectedComponentsWithStats((pixels[..., 0] > 127).astype(np.uint8))[2][1:, :4])
        boxes[:, 2:] += boxes[:, :2]
        scores = torch.full((len(boxes),), 0.5)
        return Detections.join([Detections.from_class(index, boxes.float(), scores) for index in range(2)])


@pytest.fixture(autouse=True)
def blob_detector(monkeypatch, tmp_path):
    monkeypatch.setattr("track_transfer.pipeline.detect.open_detector", lambda *_: BlobDetector())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = SECRET
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2024:05:01 12:30:00"
    Image.fromarray(draw_blobs((8, 8), (40, 8))).save("in/=é.jpg", exif=exif)


def draw_blobs(*corners):
    pixels = np.zeros((64, 96, 3), np.uint8)
    for x, y in corners:
        pixels[y : y + 16, x : x + 16] = 255
    return pixels


def write_test_video(path, frames, milliseconds=None):
    with av.open(path, "w") as container:
        container.metadata["title"] = SECRET
        stream = container.add_stream("libx264", 10, width=96, height=64, time_base=Fraction(1, 1000))
        stream.codec_context.time_base = Fraction(1, 1000)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = milliseconds[index] if milliseconds else 100 * index, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_counts_cover_images_and_sampled_frames_of_variable_rate_video(tmp_path, caplog):
    write_test_video("in/walk.mp4", [draw_blobs((8, 8))] * 5 + [draw_blobs()], [0, 100, 200, 500, 600, 2100])
    (tmp_path / "in/broken.mp4").write_text("not a video")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["detect", "run", "in", "--out=counts.csv", "--fps=2", "--draw=drawn"])
    assert read_rows(tmp_path / "counts.csv") == [
        ["file", "frame", "timestamp", "'=blob", "'007"],
        ["'=é.jpg", "", "2024-05-01T12:30:00", "2", "0"],
        ["walk.mp4", "0", "0.0", "1", "0"],
        ["walk.mp4", "3", "0.5", "1", "0"],
        ["walk.mp4", "5", "2.1", "0", "0"],
    ]
    assert "broken.mp4" in caplog.text
    assert sorted(path.name for path in tmp_path.glob("drawn/[!.]*")) == ["=é.jpg", "walk.mp4.boxes.mp4"]
    assert not any(SECRET.encode() in content for content in read_files(tmp_path / "drawn").values())
    tt.detect("run", "in/=é.jpg", out="counts.csv", draw_score=0.1)
    assert read_rows(tmp_path / "counts.csv")[1][3:] == ["2", "2"]


def test_json_result_has_the_paths_and_counts(capsys):
    write_test_video("in/walk.mp4", [draw_blobs((8, 8))] * 3)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["detect", "run", "in", "--out=boxes.json", "--draw=drawn", "--json"])
    assert json.loads(capsys.readouterr().out)["result"] == {
        "path": "boxes.json",
        "tracks_path": None,
        "drawn_path": "drawn",
        "image_count": 4,
        "counts": {"=blob": 5, "007": 0},
    }


def test_tracking_counts_each_object_once(tmp_path):
    pytest.importorskip("norfair")
    # One object is occluded in frames 8 and 9, another enters at frame 12, and a third blob lasts one frame.
    frames = [
        draw_blobs(
            *[(2 * index, 2)] * (index not in (8, 9)), *[(70 - index, 40)] * (index >= 12), *[(4, 44)] * (index == 5)
        )
        for index in range(20)
    ]
    write_test_video("walk.mp4", frames)
    tt.detect("run", "walk.mp4", out="counts.csv", track=True)
    header, *rows = read_rows(tmp_path / "counts.csv")
    assert header[5] == "'=blob (total)" and [int(row[5]) for row in rows] == [0] * 2 + [1] * 12 + [2] * 6
    assert {(row[3], row[7]) for row in read_rows(tmp_path / "counts.tracks.csv")[1:]} == {("1", "2.0"), ("2", "40.0")}
    assert (tmp_path / "counts.boxes.mp4").is_file()


def test_video_results_are_not_held_in_memory(tmp_path):
    def measure_peak_bytes(frame_count):
        write_test_video("walk.mp4", [draw_blobs((8, 8))] * frame_count)
        tracemalloc.start()
        result = tt.detect("run", "walk.mp4", out="detections.json", draw_video=False)
        peak_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert result.images[-1].name == f"walk.mp4/{frame_count - 1:06}"
        assert len(json.loads((tmp_path / "detections.json").read_text())["annotations"]) == 2 * frame_count
        return peak_bytes

    baseline_bytes = measure_peak_bytes(50)
    assert measure_peak_bytes(350) - baseline_bytes < 300 * 200  # A frame's detections take over 600 bytes.
    assert not list(tmp_path.glob("*.boxes.mp4"))


def test_outputs_of_other_commands_and_edited_outputs_are_kept(tmp_path):
    result = tt.detect("run", "in", out="edited.json", draw="drawn")
    (tmp_path / "edited.json").write_text((tmp_path / "edited.json").read_text().replace("0.5", "1.0"))
    write_coco(tmp_path / "pseudo_gt.json", result)
    export_boxes(result, tmp_path / "in", tmp_path / "export", "coco")
    before = read_files(tmp_path)
    for source, options, message in [
        ("in", {"out": "edited.json"}, "edited"),
        ("in", {"out": "pseudo_gt.json"}, "did not write it"),
        ("in", {"out": "export/annotations/instances_train.json"}, "did not write it"),
        ("in", {"out": "new.json", "draw": "export"}, "output of `tt export`"),
        ("drawn", {"draw": "drawn"}, "is an input"),
        ("in", {"out": "counts.xlsx"}, "must end in"),
    ]:
        with pytest.raises(tt.TrackTransferError, match=message):
            tt.detect("run", source, **options)
    assert read_files(tmp_path) == before


def test_unreadable_input_replaces_nothing(tmp_path):
    tt.detect("run", "in", out="detections.json", draw="drawn")
    (tmp_path / "in/=é.jpg").write_text("damaged")
    before = read_files(tmp_path)
    with pytest.raises(tt.TrackTransferError, match="no image or video can be read"):
        tt.detect("run", "in", out="detections.json", draw="drawn")
    assert read_files(tmp_path) == before
