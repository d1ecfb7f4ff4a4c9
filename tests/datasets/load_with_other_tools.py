"""Prints, as JSON, the boxes that supervision and Datumaro find in exports. It runs in their own environment."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import datumaro
import numpy as np
import supervision
from supervision import DetectionDataset

SPLITS = ("train", "val")


def load_with_supervision(root, format):
    loaded = {}
    for split in SPLITS:
        if format == "coco":
            data = DetectionDataset.from_coco(f"{root}/images/{split}", f"{root}/annotations/instances_{split}.json")
        elif format == "yolo":
            data = DetectionDataset.from_yolo(f"{root}/images/{split}", f"{root}/labels/{split}", f"{root}/data.yaml")
        else:
            data = DetectionDataset.from_pascal_voc(f"{root}/JPEGImages", f"{root}/Annotations")
        for path, _, detections in data:
            rows = zip(detections.class_id, detections.xyxy.tolist(), strict=True)
            loaded[Path(path).stem] = [[data.classes[index], *box] for index, box in rows]
    return loaded


def load_with_datumaro(root, format):
    data = datumaro.Dataset.import_from(
        str(root), {"coco": "coco_instances", "voc": "voc_detection"}.get(format, format)
    )
    labels = data.categories()[datumaro.AnnotationType.label]
    assert set(data.subsets()) == set(SPLITS)
    assert all(item.media.data is not None for item in data)
    return {item.id: [[labels[box.label].name, *map(float, box.points)] for box in item.annotations] for item in data}


def convert_detections(expression, path):
    """Evaluates `expression` on a stand-in for a detector's result, since this environment has no torch."""
    columns = {name: SimpleNamespace(numpy=array.copy) for name, array in np.load(path).items()}
    result = eval(expression, {"sv": supervision, "found": SimpleNamespace(**columns)})
    return [result.xyxy.tolist(), result.class_id.tolist(), result.confidence.tolist(), result.area.tolist()]


if __name__ == "__main__":
    expression, detections_path, *directories = sys.argv[1:]
    readers = {"supervision": load_with_supervision, "datumaro": load_with_datumaro}
    roots = [Path(argument) for argument in directories]
    results = {tool: {root.name: read(root, root.name) for root in roots} for tool, read in readers.items()}
    print(json.dumps(results | {"detections": convert_detections(expression, detections_path)}))
