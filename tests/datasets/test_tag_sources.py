"""Tags as other tools export them: each is read correctly, or stops with the option that settles it."""

import json

import pytest
from PIL import Image
from test_tags import CLEAN, EXPECTED, list_labels, make_voc_xml, write
from test_videos import encode_video, make_numbered_frames

from track_transfer.datasets.coco_reader import read_coco_annotations
from track_transfer.datasets.input_summary import format_input_summary
from track_transfer.datasets.limits import MAX_JSON_OBJECTS, MAX_TABLE_BYTES, MAX_TABLE_ROWS
from track_transfer.datasets.tag_options import TagOptions
from track_transfer.datasets.tags import read_tags
from track_transfer.datasets.video_discovery import find_videos
from track_transfer.errors import InputProblemsError

NAMES = [name for name, _ in EXPECTED]


def make_table(header, *cells, names=NAMES):
    return "\n".join([header, *(f"{name},{cell}" for name, cell in zip(names, cells, strict=True))])


def make_list_table(both, empty):
    quoted = ['"' + cell.replace('"', '""') + '"' for cell in (both, empty)]
    return make_table("image,label", *quoted, "dog", "cat")


def make_path_table(template, header="image,labels"):
    return make_table(header, "cat;dog", "", "dog", "cat", names=map(template.format, NAMES))


def make_long_table(title, present, absent):
    rows = [f"{name},{tag},{present if tag in tags else absent}" for name, tags in EXPECTED for tag in ("cat", "dog")]
    return "\n".join([f"image,label,{title}", *rows])


def read_table_tags(tmp_path, text, **options):
    write(tmp_path, {"tags.csv": text} | {f"photos/{name}": "" for name in NAMES})
    return read_tags(tmp_path / "photos", tmp_path / "tags.csv", options=TagOptions(**options))


TWO_COLUMN_PATHS = (
    "Root,File,RelativePath,Species\nx,002.jpg,,cat;dog\nx,10.jpg,,\nx,a.jpg,day\\,dog\nx,a.jpg,night,cat"
)
TABLES = {
    "binary confidence": make_long_table("Confidence", 1, 0),
    "presence": make_long_table("is_present", "TRUE", "FALSE"),
    "high confidence": make_table("image,label,score", "cat;dog,0.9", "empty,0.1", "dog,0.8", "cat,1"),
    "count": make_table("image,species,count", "cat;dog,2", ",0", "dog,1", "cat,7"),
    "blank flag": make_table("image,cat,dog,is_blank", "1,1,0", "0,0,1", "0,1,0", "1,0,0"),
    "split flag": make_table("image,cat,dog,is_valid", "1,1,True", "0,0,False", "0,1,False", "1,0,False"),
    "row index": ",image,cat,dog\n0,002.jpg,1,1\n1,10.jpg,0,0\n2,day/a.jpg,0,1\n3,night/a.jpg,1,0",
    "json choices": make_list_table('{"choices": ["cat", "dog"]}', '{"choices": []}'),
    "json regions": make_list_table('[{"x": 1, "rectanglelabels": ["cat"]}, {"rectanglelabels": ["dog"]}]', "[]"),
    "python dict": make_list_table("{'labels': ['cat', 'dog']}", "{}"),
    "numpy array": make_list_table("['cat' 'dog']", "[]"),
    "python tuple": make_list_table("('cat', 'dog')", ""),
    "r vector": make_list_table('c("cat", "dog")', ""),
    "sql array": make_list_table("{cat,dog}", "{}"),
    **{word: make_list_table("cat;dog", word) for word in ["Empty", "blank", "no_animal", "False Trigger", "\u2014"]},
    "path in two columns": TWO_COLUMN_PATHS,
    "title with header words": "Photos,Tags\n,\n" + CLEAN.replace("image", "file name"),
    "data with header words": make_path_table("photos,{}", "folder,file,species"),
    "unknown image header": make_path_table("{}", "SourceFile,Keywords"),
    "numeric ids": make_path_table("10,{}", "id,url,tags"),
    "repeated tag column": make_table("image,label,class,tags", "cat;dog,cat;dog", "", "dog,dog", "cat,cat"),
    "storage path": make_path_table("s3://bucket/spring/{}"),
    "signed url": make_path_table("https://example.com/a%20b/{}?key=1/2").replace("002", "%3002"),
    "local files url": make_path_table("/data/local-files/?d=set/{}"),
    "windows path": make_path_table("D:/export/{}").replace("/", "\\"),
    "pipes": CLEAN.replace(",", "|"),
}
# Each table, the cause of its error, and the options that settle it.
AMBIGUOUS_TABLES = [
    (make_list_table("cat dog", ""), "--tag-separator", {"tag_separator": "space"}),
    (make_list_table("cat+dog", ""), "--tag-separator", {"tag_separator": "+"}),
    (make_list_table("cat and dog", ""), "--tag-separator", {"tag_separator": " and "}),
    (make_list_table("cat;dog", "no_cat"), "--negative-tags", {"negative_tags": "no cat"}),
    (make_list_table("cat;dog", "NA"), "--negative-tags", {"negative_tags": "NA"}),
    (make_long_table("score", 0.9, 0.02), "row 4: .*--min-confidence", {"min_confidence": 0.5}),
    (make_long_table("value", "yes", "no"), "--confidence-column 'value'", {"confidence_column": "value"}),
    (make_long_table("conf", 93, 12), "--min-confidence", {"min_confidence": 50}),
    (make_long_table("Count", 3, 0), "--confidence-column 'Count'", {"confidence_column": "count"}),
    (
        make_table("image,label,is_blank", "cat;dog,1", ",1", "dog,0", "cat,0"),
        "is_blank",
        {"confidence_column": "none"},
    ),
    (make_table("image,cat,dog", "4,2", "0,0", "0,3", "5,0"), "--min-confidence", {"min_confidence": 1}),
    (make_table("image,cat,dog", ".9,.8", ".1,.2", ".1,.7", ".6,.3"), "--min-confidence", {"min_confidence": 0.5}),
    (
        make_table("image,class,species", "M,cat;dog", "", "M,dog", "M,cat"),
        "'class', 'species'",
        {"tag_column": "species"},
    ),
    (make_path_table("{}", "image,animal"), "--tag-column", {"tag_column": "Animal"}),
    (TWO_COLUMN_PATHS.replace("RelativePath", "Site"), "--image-column", {"image_column": "Site/File"}),
    (make_path_table("10.jpg,{}", "left,right,labels"), "'left', 'right'", {"image_column": "right"}),
]


@pytest.mark.parametrize("form", TABLES)
def test_exported_tables_parse_to_same_tags(tmp_path, form):
    assert list_labels(read_table_tags(tmp_path, TABLES[form])) == EXPECTED


@pytest.mark.parametrize(("text", "cause", "options"), AMBIGUOUS_TABLES, ids=range(len(AMBIGUOUS_TABLES)))
def test_ambiguous_table_requires_option(tmp_path, text, cause, options):
    with pytest.raises(InputProblemsError, match=cause):
        read_table_tags(tmp_path, text)
    assert list_labels(read_table_tags(tmp_path, text, **options)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (make_list_table("cat]", ""), "brackets or quotation marks"),
        (make_list_table('{"cat": 1, "dog": 0}', ""), "cannot tell which tags"),
        (make_list_table('[{"label": "cat", "score": 0.01}]', ""), "cannot tell which tags"),
        (make_list_table("#REF!", ""), "unclear"),
        (make_list_table("cat:0.9;dog:0.1", ""), "end in a confidence"),
        (make_table("image,label", "yes", "no", "yes", "no"), "--negative-tags"),
        ("image,cat\nunit,present\n10.jpg,1", "row 2: the column 'cat' holds 'present'"),
        (make_table("image,tags", "sun sea", "sun hill", "sea hill", "sun sea hill"), "--tag-separator"),
        (make_table("image,tags", "mammal;canid;fox", "blank", "mammal;canid;wolf", "bird;corvid;jay"), "taxon"),
        ("image,labels\ns3://x/1/10.jpg,cat\ns3://x/2/10.jpg,dog", "several different paths"),
        ("folder,file,labels\nday,a.jpg,cat\ndusk,a.jpg,dog", "row 3: there is no image 'dusk/a.jpg'"),
    ],
    ids=range(11),
)
def test_misleading_table_is_refused(tmp_path, text, cause):
    with pytest.raises(InputProblemsError, match=cause):
        read_table_tags(tmp_path, text)


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (["red fox", "red deer", "gray fox", "gray deer"], {}),
        (["dog", "hot dog", "Grevy's zebra", "bat (animal)"], {}),
        (["fox, red", "[x]", "a", "a a"], {"tag_separator": "none"}),
        (["empty", "occupied", "helmet", "no helmet"], {"negative_tags": "none"}),
    ],
)
def test_class_names_are_preserved(tmp_path, classes, options):
    text = make_table("image,label", *(f'"{name}"' for name in classes))
    assert read_table_tags(tmp_path, text, **options).classes == tuple(sorted(classes))


def test_table_limits_are_enforced(tmp_path):
    with pytest.raises(InputProblemsError, match="limit of 1,000,000 rows"):
        read_table_tags(tmp_path, "a\n" * (MAX_TABLE_ROWS + 100))
    with (tmp_path / "tags.csv").open("wb") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    with pytest.raises(InputProblemsError, match="limit of 64 MiB"):
        read_tags(tmp_path / "photos", tmp_path / "tags.csv")
    write(tmp_path, {"a.json": "{}," * (MAX_JSON_OBJECTS + 1)})
    with pytest.raises(InputProblemsError, match="limit of 2,000,000"):
        read_coco_annotations(tmp_path / "a.json")


def read_directory_labels(root, directories, **options):
    write(root, {f"{directory}/a.jpg": directory for directory in directories})
    labels = dict(list_labels(read_tags(root, None, options=TagOptions(**options))))
    return [tags and ";".join(sorted(tags)) for tags in (labels[f"{directory}/a.jpg"] for directory in directories)]


@pytest.mark.parametrize(
    "expected",
    [
        {"train/cat": "cat", "Valid/dog": "dog", "train/empty": set(), "test": None},
        {"training_set/training_set/cat": "cat", "test_set/test_set/dog": "dog"},
        {"train2017/train": "train", "val2017/car": "car"},
        {"train/cat": "cat", "train/dog": "dog", "unlabeled": None},
        {"train": "train", "car": "car"},
        {"train/2024": "train", "none": set()},
        {"cat/train": "cat", "cat/val": "cat", "dog/train": "dog", "dog/val": "dog"},
        {"cat/100CANON": "cat", "dog/100CANON": "dog"},
    ],
)
def test_split_directories_are_not_classes(tmp_path, expected):
    assert read_directory_labels(tmp_path, expected) == list(expected.values())


@pytest.mark.parametrize(
    ("expected", "options"),
    [
        ({"ford/cat": "cat", "ridge/cat": "cat", "ridge/dog": "dog"}, {"class_depth": 2}),
        ({"cat/day": "cat", "dog/day": "dog"}, {"class_depth": 1}),
        ({"pets/cat": "cat", "pets/dog": "dog"}, {"class_depth": 2}),
        ({"train/cat": "cat", "val/cat": "cat", "extra/dog": "dog"}, {"class_depth": 2}),
        ({"images/cat": "cat"}, {"class_depth": 2}),
        ({"cat": "cat", "dog": "dog", "cat_dog": "cat;dog"}, {"tag_separator": "_"}),
        ({"cat": "cat", "not_cat": set()}, {"negative_tags": "not_cat"}),
    ],
)
def test_ambiguous_directories_require_option(tmp_path, expected, options):
    with pytest.raises(InputProblemsError, match="--" + next(iter(options)).replace("_", "-")):
        read_directory_labels(tmp_path, expected)
    assert read_directory_labels(tmp_path, expected, **options) == list(expected.values())


def test_splits_without_classes_are_refused(tmp_path):
    with pytest.raises(InputProblemsError, match="no tags"):
        read_directory_labels(tmp_path, ["train", "test"])


def make_coco(names, *annotations):
    return json.dumps(
        {
            "images": [{"id": index, "file_name": name} for index, name in enumerate(names)],
            "categories": [{"id": index, "name": name} for index, name in enumerate(["cat", "dog", "empty"])],
            "annotations": [{"image_id": str(image), "category_id": tag} | extra for image, tag, extra in annotations],
        }
    )


@pytest.mark.parametrize("extra", [{}, {"bbox": []}, {"bbox": None, "segmentation": {"counts": "x"}}])
@pytest.mark.parametrize("template", ["{}", "gs://bucket/x/{}", "../../media/{}"])
def test_coco_tags_need_no_boxes_or_local_names(tmp_path, template, extra):
    annotations = [(image, tag, extra) for image, tag in [(0, 0), (0, 1), (1, 2), (2, 1), (3, 0)]]
    write(tmp_path, {"a.json": make_coco(map(template.format, NAMES), *annotations)} | dict.fromkeys(NAMES, ""))
    assert list_labels(read_tags(tmp_path, tmp_path / "a.json")) == EXPECTED


@pytest.mark.parametrize("name", ["/data/upload/3/8f3a2b1c-a.png", "images\\8f3a2b1c__a.png", "a_png.rf.09af3b.jpg"])
def test_names_changed_by_labeling_tools_are_matched(tmp_path, name):
    write(tmp_path, {"a.json": make_coco([name], (0, 0, {})), "a.png": ""})
    assert list_labels(read_tags(tmp_path, tmp_path / "a.json")) == [("a.png", {"cat"})]


def test_coco_polygon_supplies_missing_box_and_boxed_empty_is_a_class(tmp_path):
    write(tmp_path, {"a.json": make_coco(["a.jpg"], (0, 2, {"segmentation": [[1, 9, 5, 2, 8, 7]]})), "a.jpg": ""})
    assert read_coco_annotations(tmp_path / "a.json").images[0].annotations[0].box == (1, 2, 8, 9)
    assert read_tags(tmp_path, tmp_path / "a.json").classes == ("empty",)


def test_coco_file_in_each_split_directory_is_read(tmp_path):
    for tag, split in enumerate(["train", "valid"]):
        write(tmp_path / split, {"_annotations.coco.json": make_coco(["a.jpg"], (0, tag, {})), "a.jpg": ""})
    assert list_labels(read_tags(tmp_path, None)) == [("train/a.jpg", {"cat"}), ("valid/a.jpg", {"dog"})]


def test_voc_annotation_directory_is_case_insensitive(tmp_path):
    write(tmp_path, {"annotations/a.xml": make_voc_xml("cat"), "images/a.png": ""})
    assert list_labels(read_tags(tmp_path, None)) == [("images/a.png", {"cat"})]


def test_input_summary_lists_columns_counts_and_skipped_files(tmp_path):
    table = "file,species,notes\na.png,cat,x\nb.png,cat;dog\nc.png,blank\nd.png,unknown\nbad.png,dog"
    write(tmp_path, {"tags.csv": table, "images/bad.png": "", "images/f.cr3": "", "videos/cat/bad.mp4": ""})
    for stem in "abcde":
        Image.new("L", (4, 4)).save(tmp_path / "images" / f"{stem}.png")
    encode_video(tmp_path / "videos/cat/a.mp4", make_numbered_frames())
    tag_table = read_tags(tmp_path / "images", tmp_path / "tags.csv")
    summary, (*skipped_lines, video_line) = format_input_summary(tag_table, find_videos(tmp_path / "videos", ["cat"]))
    assert summary.splitlines() == [
        "Tags: tags.csv: images in 'file'; tags in 'species'; not used: 'notes'",
        "Classes: 2",
        "  cat: 2 images, 1 video",
        "  dog: 1 image, 0 videos",
        "Negatives: 1 image",
        "Untagged: 1 image",
        "Videos: 1",
    ]
    assert skipped_lines == [
        "Skipped 1 file (not listed in the tags): e.png",
        "Skipped 1 file (not a supported image type): f.cr3",
        "Skipped 1 file (the file is empty): bad.png",
    ]
    assert "not a readable video" in video_line and video_line.endswith("cat/bad.mp4")
