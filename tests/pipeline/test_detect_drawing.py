import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image

import track_transfer as tt
from track_transfer.datasets.video_writer import write_video
from track_transfer.visualization.drawing import get_class_color


def has_bottom_edge(pixels, detections):
    """Whether the top-scoring box's bottom edge has its class color, within the compression error."""
    x1, _, x2, y2 = detections.boxes[0].round().int().tolist()
    rows = pixels[y2 - 3 : y2 + 1, x1 + 4 : x2 - 4].mean(1)
    return np.abs(rows - get_class_color(int(detections.classes[0]))).max(1).min() < 40


@pytest.fixture(scope="module")
def source_image(demo_dataset):
    return Image.open(demo_dataset.images / "photo_000.jpg").resize((800, 600))


def test_drawn_images_are_upright_and_excluded_from_inputs(trained_run, source_image, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    source_image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif)
    source_image.save(tmp_path / "a.png")
    for _ in range(2):
        result = tt.detect(trained_run, tmp_path, draw=tmp_path / "drawn", draw_score=0.1, device="cpu")
    assert [image.name for image in result.images] == ["a.jpg", "a.png"]
    for image, name in zip(result.images, ("a.jpg", "a.png.jpg"), strict=True):
        assert has_bottom_edge(np.array(Image.open(tmp_path / "drawn" / name)), image.detections)
        assert not has_bottom_edge(np.array(source_image), image.detections)


def test_detect_writes_annotated_video_next_to_json(trained_run, source_image, tmp_path):
    source, drawn = tmp_path / "walk.mp4", tmp_path / "walk.boxes.mp4"
    write_video(source, [np.roll(source_image, 10 * step, 1) for step in range(3)], rate=10)
    shutil.copy(source, drawn)
    with pytest.raises(tt.TrackTransferError, match="did not write it"):
        tt.detect(trained_run, source, out=tmp_path / "walk.json", device="cpu")
    assert drawn.read_bytes() == source.read_bytes()

    drawn.unlink()
    for _ in range(2):
        result = tt.detect(trained_run, source, out=tmp_path / "walk.json", draw_score=0.1, device="cpu")
    image_entries = json.loads((tmp_path / "walk.json").read_text())["images"]
    assert [image["file_name"] for image in image_entries] == [f"walk.mp4/00000{index}" for index in range(3)]
    with av.open(drawn) as video:
        assert video.streams.video[0].average_rate == 10
        for frame, image in zip(video.decode(video=0), result.images, strict=True):
            assert has_bottom_edge(frame.to_ndarray(format="rgb24"), image.detections)
