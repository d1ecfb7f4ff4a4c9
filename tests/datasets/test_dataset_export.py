import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from torchvision.datasets import CocoDetection

from track_transfer.datasets.coco import AnnotationSet, ImageDetections
from track_transfer.datasets.export import Provenance, export_boxes
from track_transfer.errors import InputProblemsError, TrackTransferError
from track_transfer.evaluation.detections import evaluate
from track_transfer.structures.boxes import Detections

FORMATS = ("coco", "yolo", "voc")
CLASSES = ("no", "vélo & co")
SIZE = (80, 60)
# Each image's name, the stem that it is exported under, and its one object.
IMAGES = {
    "day/a.jpg": ("day_a", ["no", 10, 5, 40, 25]),
    "night/a.jpg": ("night_a", ["vélo & co", 0, 0, 30, 60]),
    "sideways.jpg": ("sideways", ["no", 50, 10, 78, 30]),
    "phone 1.2.heic": ("phone_1_2", ["vélo & co", 20, 30, 80, 50]),
    "été.png": ("été", ["no", 4, 4, 24, 44]),
    "blank.JPEG": ("blank", None),
}
EXPECTED = {stem: [annotation] if annotation else [] for stem, annotation in IMAGES.values()}


def make_detections(*rows):
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    return Detections(table[:, 2:], table[:, 0].long(), table[:, 1])


@pytest.fixture(scope="module")
def source_data(tmp_path_factory):
    root, images = tmp_path_factory.mktemp("photos"), []
    for name, (_, annotation) in IMAGES.items():
        image, exif = Image.new("RGB", SIZE), Image.Exif()
        if annotation:
            image.paste("white", annotation[1:])
        if name == "sideways.jpg":
            image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
        (root / name).parent.mkdir(exist_ok=True)
        image.save(root / name, exif=exif.tobytes())
        rows = [(CLASSES.index(annotation[0]), 0.9, *annotation[1:])] if annotation else []
        images.append(ImageDetections(name, SIZE, make_detections(*rows)))
    return AnnotationSet(CLASSES, tuple(images)), root


def read_files(directory):
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return {name: (directory / name).read_bytes() for name in names if not name.startswith(".")}


def test_torchvision_and_pycocotools_load_boxes_aligned_with_images(source_data, tmp_path):
    summary = export_boxes(*source_data, tmp_path, "coco", 0.5, 0.4, 0)
    assert (summary.train + summary.val, summary.boxes, summary.left_out) == (6, 5, ())
    loaded = {}
    for split in ("train", "val"):
        data = CocoDetection(tmp_path / "images" / split, tmp_path / "annotations" / f"instances_{split}.json")
        for image_id, (image, targets) in zip(data.ids, data, strict=True):  # It ignores EXIF.
            rows = loaded[Path(data.coco.imgs[image_id]["file_name"]).stem] = []
            for target in targets:
                x, y, width, height = target["bbox"]
                rows.append([data.coco.cats[target["category_id"]]["name"], x, y, x + width, y + height])
                assert Image.fromarray(np.array(image)[..., 1] > 127).getbbox() == tuple(rows[-1][1:])
    assert loaded == EXPECTED


@pytest.mark.skipif("TT_INTEROP_PYTHON" not in os.environ, reason="TT_INTEROP_PYTHON names no Python with the readers")
def test_supervision_and_datumaro_load_exported_boxes(source_data, tmp_path):
    for format in FORMATS:
        export_boxes(*source_data, tmp_path / format, format, 0.5, 0.4, 0)
    detections = Detections(torch.tensor([[1.0, 2, 4, 8]]), torch.tensor([1]), torch.tensor([0.75]))
    np.savez(tmp_path / "detections.npz", **{name: column.numpy() for name, column in vars(detections).items()})
    manual = (Path(__file__).parents[2] / "docs/detecting.md").read_text(encoding="utf-8")
    [expression] = re.findall(r"sv\.Detections\(.*\)", manual)
    script = Path(__file__).with_name("load_with_other_tools.py")
    command = [os.environ["TT_INTEROP_PYTHON"], script, expression, tmp_path / "detections.npz"]
    command += [tmp_path / format for format in FORMATS]
    results = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    assert results["detections"] == [[[1, 2, 4, 8]], [1], [0.75], [18]]
    for tool in ("supervision", "datumaro"):
        for format in FORMATS:
            tolerance = 1 if (tool, format) == ("datumaro", "voc") else 0.01  # It takes VOC's corners to count from 0.
            expected = {stem: [pytest.approx(row, abs=tolerance) for row in rows] for stem, rows in EXPECTED.items()}
            assert results[tool][format] == expected, (tool, format)


@pytest.mark.parametrize("format", FORMATS)
def test_exports_load_as_ground_truth(source_data, tmp_path, format):
    export_boxes(*source_data, tmp_path, format)
    renamed = tuple(replace(image, name=f"{IMAGES[image.name][0]}.jpg") for image in source_data[0].images)
    result = evaluate(AnnotationSet(CLASSES, renamed), tmp_path)
    assert (result.images, result.mean.coco_ap) == (6, pytest.approx(1))


def test_score_threshold_creates_no_false_negatives(source_data, tmp_path, caplog):
    box = (1, 1, 9, 9)
    images = (
        ImageDetections("day/a.jpg", SIZE, make_detections((0, 0.9, *box), (0, 0.2, *box))),
        ImageDetections("night/a.jpg", SIZE, make_detections((0, 0.9, *box), (1, 0.2, *box))),
        ImageDetections("blank.JPEG", SIZE, make_detections()),
        ImageDetections("gone.jpg", SIZE, make_detections()),
        ImageDetections("été.png", (8, 6), make_detections()),
    )
    summary = export_boxes(AnnotationSet(CLASSES, images), source_data[1], tmp_path, "yolo", 0.5)
    assert (summary.train, summary.boxes, summary.left_out) == (2, 1, ("night/a.jpg", "gone.jpg", "été.png"))
    assert (tmp_path / "labels/train/day_a.txt").read_text() == "0 0.062500 0.083333 0.100000 0.133333\n"
    assert "gone.jpg" in caplog.text and "size has changed" in caplog.text


def test_colliding_file_names_are_disambiguated_and_splits_are_stable(tmp_path):
    names = ["a/b.jpg", "a_b.jpg", "a b.jpg", "a_b.png", *(f"{index}.jpg" for index in range(56))]
    (root := tmp_path / "photos" / "a").mkdir(parents=True)
    for seed, name in enumerate(names):
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
            root.parent / name
        )

    def export_validation_stems(count, seed):
        detections = Detections.from_class(0, torch.tensor([[1.0, 1, 6, 6]]), torch.ones(1))
        annotation_set = AnnotationSet(
            CLASSES, tuple(ImageDetections(name, (32, 32), detections) for name in names[:count])
        )
        export_boxes(annotation_set, root.parent, tmp_path / "out", "voc", 0, 0.3, seed)
        assert len(list((tmp_path / "out/JPEGImages").iterdir())) == count
        return set((tmp_path / "out/ImageSets/Main/val.txt").read_text().split())

    small_split, large_split = export_validation_stems(30, 0), export_validation_stems(60, 0)
    assert small_split == large_split - {str(index) for index in range(26, 56)}
    assert 9 <= len(large_split) <= 27 and large_split != export_validation_stems(60, 1)


def test_export_rejects_path_traversal(source_data, tmp_path):
    images = tuple(
        ImageDetections(name, SIZE, Detections()) for name in ["../a.jpg", str(source_data[1] / "day/a.jpg")]
    )
    with pytest.raises(InputProblemsError) as raised:
        export_boxes(AnnotationSet(CLASSES, images), source_data[1] / "day", tmp_path / "out", "coco")
    assert len(raised.value.problems) == 2 and not list(tmp_path.iterdir())


def test_repeated_export_replaces_only_generated_files(source_data, tmp_path):
    export_boxes(*source_data, tmp_path / "clean", "voc")
    export_boxes(*source_data, out := tmp_path / "out", "yolo", 0, 0.4)
    (out / "labels/train.cache").write_bytes(b"theirs")
    export_boxes(*source_data, out, "voc")
    assert read_files(out) == read_files(tmp_path / "clean") | {"labels/train.cache": b"theirs"}
    assert not (out / "images").exists()


@pytest.mark.parametrize(("earlier", "name"), [(False, "notes.txt"), (True, "labelmap.txt"), (True, "data.yaml")])
def test_export_refuses_to_overwrite_modified_files(source_data, tmp_path, earlier, name):
    if earlier:
        export_boxes(*source_data, tmp_path, "voc")
    (tmp_path / name).write_text("theirs")
    before = read_files(tmp_path)
    with pytest.raises(InputProblemsError, match="directory"):
        export_boxes(*source_data, tmp_path, "yolo")
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("moves", [0, 5, 10, 16, 22, 26])
def test_interrupted_export_is_complete_or_has_no_index(source_data, tmp_path, monkeypatch, moves):
    export_boxes(*source_data, tmp_path / "clean", "yolo", 0, 0.4)
    export_boxes(*source_data, out := tmp_path / "out", "yolo")
    before, remaining_moves, move = read_files(out), iter(range(moves)), Path.replace

    def move_until_full(source, target):
        if next(remaining_moves, None) is None:
            raise OSError(28, "No space left on device")
        return move(source, target)

    with monkeypatch.context() as patch, pytest.raises(TrackTransferError, match="No space"):
        patch.setattr(Path, "replace", move_until_full)
        export_boxes(*source_data, out, "yolo", 0, 0.4)
    assert read_files(out) == before or not (out / "data.yaml").exists()
    export_boxes(*source_data, out, "yolo", 0, 0.4)
    assert read_files(out) == read_files(tmp_path / "clean")


def test_export_refuses_to_replace_its_inputs(source_data, tmp_path):
    export_boxes(*source_data, tmp_path, "coco")
    before = read_files(tmp_path)
    images = (ImageDetections("day_a.jpg", SIZE, make_detections((0, 1, 1, 1, 9, 9))),)
    with pytest.raises(InputProblemsError, match="is an input"):
        export_boxes(AnnotationSet(CLASSES, images), tmp_path / "images/train", tmp_path, "yolo")
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("format", FORMATS)
def test_readme_describes_export_and_no_file_holds_an_absolute_path(source_data, tmp_path, format):
    provenance = Provenance({"mining.clusters": 40}, {"no": "poor"})
    export_boxes(*source_data, tmp_path, format, 0.5, provenance=provenance)
    readme = (tmp_path / "README.md").read_text()
    for expected in "| no | 3 | poor |", "co | 2 | not assessed |", "6 in train", "min_score: 0.5", "clusters: 40":
        assert expected in readme
    assert not any(os.fsencode(tmp_path.parent) in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_masks_are_exported_as_polygons(source_data, tmp_path, format):
    mask = np.zeros((48, 48), bool)
    mask[:, :16] = mask[24:, 32:] = True
    expected = np.zeros(SIZE[::-1], bool)
    expected[6:54, 20:68] = mask
    detections = make_detections((0, 0.1, 1, 1, 9, 9), (0, 0.9, 20, 6, 68, 54), (1, 0.9, 0, 0, 8, 6))
    annotation_set = AnnotationSet(CLASSES, (ImageDetections("day/a.jpg", SIZE, detections),))
    masks = {"day/a.jpg": [~mask, mask, None]}
    assert export_boxes(annotation_set, source_data[1], tmp_path, format, 0.5, masks=masks).masks == 1
    if format == "coco":
        coco = COCO(tmp_path / "annotations/instances_train.json")
        actual = coco.annToMask(coco.anns[1]) > 0
        assert "segmentation" not in coco.anns[2] and coco.anns[1]["area"] == pytest.approx(mask.sum(), rel=0.03)
    else:
        outline, rectangle = (
            line.split()[1:] for line in (tmp_path / "labels/train/day_a.txt").read_text().splitlines()
        )
        assert list(map(float, rectangle)) == [0, 0, 0.1, 0, 0.1, 0.1, 0, 0.1]
        canvas = Image.new("1", (800, 600))
        ImageDraw.Draw(canvas).polygon((np.array(outline, float).reshape(-1, 2) * canvas.size).ravel().tolist(), 1)
        actual = np.array(canvas)[5::10, 5::10]
    assert (actual & expected).sum() / (actual | expected).sum() > 0.95
