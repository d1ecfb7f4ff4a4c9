from pathlib import PurePosixPath

import pytest
from test_tags import write

from track_transfer.datasets.formats import read_dataset
from track_transfer.datasets.tags import read_tags
from track_transfer.errors import InputProblemsError

BOX = "0.5 0.5 0.2 0.4"
NAMES = "names: [cat, dog]\n"
STANDARD = ("images/train", "labels/train", "images/val", "labels/val")
BY_SPLIT = ("train/images", "train/labels", "valid/images", "valid/labels")
# The class list, and the image and label directories of the two splits.
LAYOUTS = {
    "mixed": ({"data.yaml": NAMES + "train: train/images\nval: val"}, ("train/images", "train/labels", "val", "val")),
    "capitals": ({"data.yaml": NAMES + "train: Images\nval: Images"}, ("Images", "Labels") * 2),
    "roboflow": ({"data.yaml": NAMES + "train: ../train/images\nval: ../valid/images\ntest: ../test/images"}, BY_SPLIT),
    "stale path": ({"data.yaml": NAMES + "path: ../datasets/x\ntrain: images/train\nval: images/val\ntest:"}, STANDARD),
    "windows paths": ({"pets.yml": NAMES + "train: C:\\x\\images\\train\nval: C:\\x\\images\\val"}, STANDARD),
    "directory list": ({"data.yaml": NAMES + "train: [train/images, valid/images]"}, BY_SPLIT),
    "unlisted split": ({"data.yaml": NAMES + "train: images/train"}, STANDARD),
    "image lists": (
        {"data.yaml": NAMES + "train: t.txt", "t.txt": "./images/train/a.jpg\r\ndata/../images/train/c.jpg"},
        STANDARD,
    ),
    "other image directory": ({"data.yaml": NAMES + "train: pictures"}, ("pictures", "labels") * 2),
    "class list among labels": ({"labels/classes.txt": "cat\ndog"}, ("images", "labels") * 2),
}


def write_dataset(root, files, directories):
    train_images, train_labels, val_images, val_labels = directories
    write(root, files | {f"{train_images}/a.jpg": "", f"{train_images}/c.jpg": "", f"{val_images}/b.jpg": ""})
    write(root, {f"{train_labels}/a.txt": f"0 {BOX}", f"{val_labels}/b.txt": f"1 {BOX}", "runs/results.png": ""})


def get_labels(tag_table):
    return {PurePosixPath(image.name).stem: image.labels for image in tag_table.images}


def read_label_line(root, config, line):
    write(root, {"data.yaml": config, "images/a.jpg": "", "labels/a.txt": line})
    return read_dataset(root).images[0].annotations[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_yolo_layouts_give_same_tags(tmp_path, layout):
    write_dataset(tmp_path, *LAYOUTS[layout])
    assert get_labels(read_tags(tmp_path, None)) == {"a": {"cat"}, "b": {"dog"}, "c": set()}
    assert sorted(len(image.annotations) for image in read_dataset(tmp_path).images) == [0, 1, 1]


def test_path_key_is_followed(tmp_path):
    write_dataset(tmp_path / "set", {}, STANDARD)
    write(tmp_path, {"configs/pets.yaml": "path: ../set\ntrain: images/train\nval: images/val\nnc: 2"})
    dataset = read_dataset(tmp_path / "configs/pets.yaml")
    assert dataset.classes == ("class_0", "class_1")
    assert [image.name for image in dataset.images] == ["images/train/a.jpg", "images/train/c.jpg", "images/val/b.jpg"]


def test_copied_dataset_does_not_read_original(tmp_path):
    config = {"data.yaml": NAMES + f"path: {tmp_path / 'original'}\ntrain: images/train"}
    for name in ("original", "copy"):
        write_dataset(tmp_path / name, config, STANDARD)
    assert all(str(tmp_path / "copy") in image.source for image in read_dataset(tmp_path / "copy").images)


def test_split_without_labels_gives_no_negatives(tmp_path, caplog):
    config = NAMES + "train: images/train\nval: images/val\ntest: images/test"
    write_dataset(tmp_path, {"data.yaml": config, "images/test/d.jpg": ""}, STANDARD)
    assert get_labels(read_tags(tmp_path, None)).keys() == {"a", "b", "c"}
    assert "split 'test'" in caplog.text


@pytest.mark.parametrize(
    ("config", "line"),
    [
        ("kpt_shape: [2, 2]", f"{BOX} 0.45 0.5 0.55 0.6"),
        ("kpt_shape: [2, 3]", f"{BOX} 0.45 0.5 2 0 0 0"),
        ("kpt_shape: [1, 3]", f"{BOX} 0.45 0.5 2 0.9"),
        ("", "0.5 0.3 0.6 0.5 0.5 0.7 0.4 0.5"),
        ("", f"{BOX} 0.9"),
    ],
)
def test_pose_and_rotated_labels_give_enclosing_box(tmp_path, config, line):
    assert read_label_line(tmp_path, NAMES + config, f"0 {line}").box == pytest.approx((0.4, 0.3, 0.6, 0.7))


@pytest.mark.parametrize(
    ("config", "line", "cause"),
    [
        (NAMES, f"0 {BOX} 0.45 0.5 0.55 0.6", "kpt_shape"),
        (NAMES, f"0 {BOX} 0.45 0.5 2", "kpt_shape"),
        (NAMES + "kpt_shape: [3, 2]", f"0 {BOX} 0.45 0.5", "6 values of 'kpt_shape'"),
        (NAMES, f"0 {BOX} 45", "four corners"),
        (NAMES, "0 0,5 0,5 0,2 0,4", "decimal points"),
        (NAMES + "nc: 3", f"0 {BOX}", "'nc' is 3"),
        ("train: images", f"0 {BOX}", "needs 'names:'"),
    ],
)
def test_invalid_yolo_error_reports_cause(tmp_path, config, line, cause):
    with pytest.raises(InputProblemsError, match=cause):
        read_label_line(tmp_path, config, line)
