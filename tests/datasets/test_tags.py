import json

import pytest

from track_transfer.datasets.tags import read_tags, write_tags
from track_transfer.errors import InputProblemsError

EXPECTED = [("002.jpg", {"cat", "dog"}), ("10.jpg", set()), ("day/a.jpg", {"dog"}), ("night/a.jpg", {"cat"})]
CLEAN = "image,labels\n002.jpg,cat;dog\n10.jpg,\nday/a.jpg,dog\nnight/a.jpg,cat\n"
TABLES = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace("cat;dog", '"cat;dog"').replace(",", ";"),
    "semicolons without quotes": CLEAN.replace(",", ";"),
    "commas without quotes": CLEAN.replace(";", ","),
    "title and gaps": "Our photos; May,\n,\n\n" + CLEAN.replace("\n", ",,\n,,\n"),
    "spaces and case": ' File Name , TAGS\n002.JPG , "Cat, DOG;"\n10.jpg, None\nDay/a.jpg,dog \n./night/a.jpg,cat\n',
    "no extensions": CLEAN.replace(".jpg", "").replace("002", "2"),
    "longer paths": CLEAN.replace("day/", "C:\\Users\\me\\Photos\\day\\").replace("night/", "photos/night/"),
    "row per tag": "id,class,file\n1,cat,night/a.jpg\n2,dog,002.jpg\n3,dog,day/a.jpg\n4,,10.jpg\n5,cat,002.jpg\n",
    "column per tag": "photo,tag 1,tag 2,notes\n002.jpg,cat,dog,blurred\n10.jpg\nday/a.jpg,,dog\nnight/a.jpg,cat\n",
    "column per class": "image,dog,cat,notes\n002.jpg,1,TRUE,dark\n10.jpg,0,0\nday/a.jpg,x,\nnight/a.jpg,no,1.0\n",
    "python lists": CLEAN.replace("cat;dog", "\"['cat', 'dog']\"").replace("10.jpg,", "10.jpg,[]"),
    "formatted numbers": "image;cat;dog\n002.jpg;1,00;1e+00\n10.jpg;0,0;-1\nday/a.jpg;0;1\nnight/a.jpg;1;0\n",
    "joined files": CLEAN + CLEAN,
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.fixture
def images(tmp_path):
    write(tmp_path / "photos", {name: "" for name, _ in EXPECTED})
    return tmp_path / "photos"


def read_table_tags(images, text, classes=None):
    write(images.parent, {"tags.csv": text})
    return read_tags(images, images.parent / "tags.csv", classes)


def list_labels(tag_table):
    return [(image.name, image.labels) for image in tag_table.images]


def make_voc_xml(*classes):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"
    objects = "".join(
        f"<object><name>{name}</name>{box}<part><name>head</name>{box}</part></object>" for name in classes
    )
    return f"<annotation><filename>stale.jpg</filename>{objects}</annotation>"


@pytest.mark.parametrize("form", TABLES)
def test_all_table_formats_parse_to_same_tags(images, form):
    tag_table = read_table_tags(images, TABLES[form])
    assert (tag_table.root, tag_table.classes, list_labels(tag_table)) == (images, ("cat", "dog"), EXPECTED)


@pytest.mark.parametrize("text", ["image,labels\n10.jpg,?\n002.jpg,cat\n", "image,cat\n10.jpg,?\n002.jpg,1\n"])
def test_rows_select_images_and_unknown_tags_are_not_negatives(images, text):
    tag_table = read_table_tags(images, text)
    assert list_labels(tag_table) == [("002.jpg", {"cat"}), ("10.jpg", None)]
    write_tags(images / "again.csv", tag_table.images)
    assert read_tags(images, images / "again.csv") == tag_table


def test_names_match_across_unicode_normalization_forms(images):
    write(images, {"e\u0301te\u0301.jpg": ""})
    assert list_labels(read_table_tags(images, "image,labels\nété.jpg,vélo\n")) == [("e\u0301te\u0301.jpg", {"vélo"})]


def test_tag_errors_are_aggregated(images):
    write(images.parent, {"outside.jpg": ""})
    rows = [
        "002.jpg,cat;?",
        ",cat",
        "10.jpg,N/A",
        "a.jpg,cat",
        "nigt/a.jpg,cat",
        "../outside.jpg,cat",
        "day/a,?",
        "day/a,",
    ]
    with pytest.raises(InputProblemsError) as raised:
        read_table_tags(images, "\n".join(["image,labels", *rows]))
    causes = {
        2: "beside a tag",
        3: "missing",
        4: "unclear",
        5: "could be",
        6: "mean 'night/a.jpg'",
        7: "no image",
        9: "?",
    }
    for problem, (row, cause) in zip(raised.value.problems, causes.items(), strict=True):
        assert f"tags.csv, row {row}: " in problem and cause in problem


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("10.jpg,cat\n", "no header"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("image,labels\n10.jpg,\n", "no image has a tag"),
        ("image,label\n10.jpg,0\n002.jpg,1\n", "just 0 and 1"),
        ("image,labels\n10.jpg,cat\0\n", "row 2: .* control character"),
        ("image,animal\n10.jpg,cat\n", "no column of tags"),
        ("image,cat\n10.jpg,1\n002.jpg,maybe\n", "row 3: the column 'cat' holds 'maybe'"),
        ('image,labels\n10.jpg,"cat\n002.jpg,dog\n', "row 2: a quotation mark"),
        ("labels,image\ncat,10.jpg,dog\n", "row 2: more cells"),
        ("image,labels\n10.jpg," + ";".join(f"c{index}" for index in range(2001)), "limit of 2000"),
    ],
    ids=range(11),
)
def test_invalid_table_error_reports_cause(images, text, cause):
    with pytest.raises(InputProblemsError, match=cause):
        read_table_tags(images, text)


def test_class_subset_treats_other_tags_as_negatives(images):
    tag_table = read_table_tags(images, CLEAN, ["CAT"])
    assert (tag_table.classes, tag_table.other_classes) == (("cat",), ("dog",))
    assert [image.labels for image in tag_table.images] == [{"cat"}, set(), set(), {"cat"}]
    with pytest.raises(InputProblemsError, match="Did you mean 'dog'"):
        read_table_tags(images, CLEAN, ["dogs"])


def test_tags_are_read_from_class_directories(tmp_path):
    write(
        tmp_path,
        {"cat/a.jpg": "1", "dog/a.jpg": "2", "cat/b.jpg": "3", "dog/x/c.jpg": "3", "none/a.jpg": "4", "z.jpg": ""},
    )
    assert dict(list_labels(read_tags(tmp_path, None))) == {
        "cat/a.jpg": {"cat"},
        "dog/a.jpg": {"dog"},
        "cat/b.jpg": {"cat", "dog"},
        "dog/x/c.jpg": {"cat", "dog"},
        "none/a.jpg": set(),
        "z.jpg": None,
    }
    with pytest.raises(InputProblemsError, match="--tags"):
        read_tags(tmp_path / "cat", None)


def test_coco_tags_are_filtered_to_moving_classes(images):
    pairs = [(0, 17), (0, 18), (0, 18), (1, 62), (2, 18), (3, 17)]
    coco = {
        "images": [{"id": index, "file_name": name} for index, (name, _) in enumerate(EXPECTED)][::-1],
        "categories": [{"id": 17, "name": "cat"}, {"id": 18, "name": "dog"}, {"id": 62, "name": "chair"}],
        "annotations": [
            {"image_id": image, "category_id": category_id, "bbox": [0, 0, 1, 1]} for image, category_id in pairs
        ],
    }
    write(images.parent, {"instances.json": json.dumps(coco)})
    assert list_labels(read_tags(images, images.parent / "instances.json", ["coco-moving"])) == EXPECTED


def test_tags_are_read_from_voc_devkit_splits(tmp_path):
    year = tmp_path / "VOC2007"
    for name, classes in {"01": ["cat"], "02": ["person", "cat"], "03": ["dog"]}.items():
        write(year, {f"JPEGImages/{name}.jpg": "", f"SegmentationClass/{name}.png": ""})
        write(year, {f"Annotations/{name}.xml": make_voc_xml(*classes)})
    write(year / "ImageSets" / "Main", {"trainval.txt": "02\r\n01\r\n", "train.txt": "01\n", "bad.txt": "01\n09\n"})
    for images, tags in [(tmp_path, None), (year, None), (year / "JPEGImages", year)]:
        tag_table = read_tags(images, tags)
        assert (tag_table.root, list_labels(tag_table)) == (
            year / "JPEGImages",
            [("01.jpg", {"cat"}), ("02.jpg", {"cat", "person"})],
        )
    assert list_labels(read_tags(tmp_path, year / "ImageSets/Main/train.txt")) == [("01.jpg", {"cat"})]
    with pytest.raises(InputProblemsError, match=r"bad\.txt, line 2"):
        read_tags(tmp_path, year / "ImageSets/Main/bad.txt")
    write(tmp_path / "VOC2010", {"JPEGImages/a.jpg": "", "Annotations/a.xml": ""})
    with pytest.raises(InputProblemsError, match="several VOC datasets"):
        read_tags(tmp_path, None)


def test_tags_are_read_from_voc_sidecar_files(images):
    write(images, {name.replace(".jpg", ".xml"): make_voc_xml(*labels) for name, labels in EXPECTED})
    assert list_labels(read_tags(images, None)) == EXPECTED
    write(images, {"10.xml": "<annotation>", "002.xml": make_voc_xml("cat").replace(">5<", "><")})
    with pytest.raises(InputProblemsError, match=r"(?s)002\.xml.*xmax.*10\.xml"):
        read_tags(images, None)


@pytest.mark.parametrize(
    ("class_list", "text"),
    [("data.yaml", "names: [dog, cat]"), ("data.yaml", "names:\n  1: cat\n  0: dog"), ("classes.txt", "dog\ncat\n")],
)
def test_tags_are_read_from_yolo_dataset(tmp_path, class_list, text):
    box, instance_mask = "0.5 0.5 0.2 0.2\n", "0.1 0.1 0.5 0.1 0.3 0.4\n"
    write(tmp_path, {class_list: text, "results.png": ""} | {f"images/{name}": "" for name, _ in EXPECTED})
    write(
        tmp_path / "labels",
        {"002.txt": f"0 {box}1 {box}", "day/a.txt": f"0 {instance_mask}", "night/a.txt": f"1 {box}"},
    )
    assert list_labels(read_tags(tmp_path / "images", tmp_path / class_list)) == EXPECTED
    assert list_labels(read_tags(tmp_path, None)) == [(f"images/{name}", labels) for name, labels in EXPECTED]
    write(tmp_path / "labels", {"10.txt": f"2 {box}0 50 50 20 20\n"})
    with pytest.raises(InputProblemsError, match=r"(?s)10\.txt, line 1: class 2.*line 2: coordinates"):
        read_tags(tmp_path, None)
