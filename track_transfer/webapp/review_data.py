"""What the review page shows, as JSON values. Final boxes are in pixels; regions are in fractions of their image."""

import json
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from track_transfer.datasets.videos import Video, read_frames
from track_transfer.errors import UnreadableFileError
from track_transfer.features.image_collection import ImageRecord
from track_transfer.label_sources.window_transfer.box_transfer import Votes
from track_transfer.labeling.corrections import REJECTED_VIDEO, SAME_OBJECT_IOU
from track_transfer.labeling.evidence import Evidence
from track_transfer.mining.clusters import MinedRegions
from track_transfer.parallel import parallel_map
from track_transfer.pipeline.active_learning import compute_priority
from track_transfer.pipeline.mine_stage import read_mined_regions
from track_transfer.pipeline.results import RunResults
from track_transfer.pipeline.run_directory import EVIDENCE_FILE, TRACKS_FILE, RunDirectory
from track_transfer.structures.boxes import Detections, pairwise_iou, rescale_boxes
from track_transfer.structures.tensor_table import group_rows_by_value
from track_transfer.tracking.tracks import FrameBoxes
from track_transfer.utils.files import hash_values
from track_transfer.utils.sampling import sample_evenly
from track_transfer.visualization.drawing import get_class_color
from track_transfer.webapp.review_images import PREVIEW_SIDE, ReviewImageStore

HEATMAP_SIDE = 24
REGIONS_PER_TAG = 10
SOURCES_PER_BOX = 4
CLUSTERS, CLUSTER_MEMBERS = 6, 12
TRACK_FRAMES = 8
UNTRACKED_FRAMES = range(0, 32, 8)

Json = dict[str, Any]


def build_page_data(run: RunDirectory, results: RunResults, images: ReviewImageStore) -> Json:
    """Also adds the images that the data refers to. Results of the stage `mine` have no boxes and no evidence."""
    classes = results.boxes.classes
    detections = {image.name: image.detections for image in results.boxes.images}
    readable = parallel_map(
        lambda image_record: image_record.name not in results.changed and images.add_image(image_record),
        results.images,
        "Images",
    )
    image_entries = {
        i: _serialize_image(image_record, detections[image_record.name], classes)
        for i, image_record in enumerate(results.images)
        if readable[i]
    }

    has_boxes = results.stage != "mine"
    mined = read_mined_regions(run, len(classes)) if has_boxes else [MinedRegions() for _ in classes]
    for regions in mined:
        for index, rows in group_rows_by_value(regions.images):
            if index in image_entries:
                image_entries[index]["regions"] += round_values(regions.boxes[rows[:REGIONS_PER_TAG]], 3)

    tracks: dict[str, FrameBoxes] = {}
    if has_boxes and run.is_current("transfer"):
        tracks = json.loads((run / TRACKS_FILE).read_bytes())
        for class_index, votes in enumerate(Evidence.from_tensors(run.read_tensors(EVIDENCE_FILE), len(classes)).votes):
            for index, rows in group_rows_by_value(votes.images):
                if index in image_entries:
                    _add_votes(
                        image_entries[index],
                        detections[image_entries[index]["name"]],
                        class_index,
                        votes[rows],
                        classes,
                    )

    results.corrections.resolve_review_statuses(results.images, classes)  # Warns of those that no longer apply.
    return {
        "run": {"name": run.directory.resolve().name, "id": get_run_id(run.directory)},
        "live": False,
        "sameObjectIou": SAME_OBJECT_IOU,
        "previewSide": PREVIEW_SIDE,
        "classes": [
            entry | {"clusters": _serialize_clusters(regions, image_entries)}
            for entry, regions in zip(serialize_classes(classes), mined, strict=True)
        ],
        "ratings": {
            row.name: row.quality.model_dump(include={"rating", "reason"})
            for row in results.summary.classes
            if row.quality
        },
        "images": list(image_entries.values()),
        "videos": _serialize_videos(results, tracks, list(image_entries.values()), images),
        "corrections": results.corrections.with_class_names(classes).model_dump(mode="json"),
    }


def get_run_id(directory: Path) -> str:
    """Keeps the runs apart in the browser's storage."""
    return hash_values(str(directory.resolve()))


def serialize_classes(classes: Sequence[str]) -> list[Json]:
    return [{"name": name, "color": get_class_color(index), "clusters": []} for index, name in enumerate(classes)]


def serialize_detections(detections: Detections, classes: Sequence[str]) -> list[Json]:
    rows = zip(
        detections.classes.tolist(), round_values(detections.boxes, 2), round_values(detections.scores, 3), strict=True
    )
    return [{"label": classes[index], "box": box, "score": score} for index, box, score in rows]


def render_heatmap(boxes: Tensor) -> Tensor:
    """How many of N x 4 boxes, in fractions, cover each cell: uint8 `HEATMAP_SIDE` square, with the peak at 255."""
    centers = (torch.arange(HEATMAP_SIDE) + 0.5) / HEATMAP_SIDE
    covers_column, covers_row = ((boxes[:, :2, None] <= centers) & (centers <= boxes[:, 2:, None])).float().unbind(1)
    counts = covers_row.T @ covers_column
    return (255 * counts / counts.max().clamp(min=1)).round().byte()


def _serialize_image(image: ImageRecord, detections: Detections, classes: Sequence[str]) -> Json:
    return {
        "name": image.name,
        "digest": image.digest,
        "size": image.size,
        "tags": None if image.classes is None else [classes[index] for index in image.tags],
        "boxes": serialize_detections(detections, classes),
        "priority": round(compute_priority(image, detections), 4),
        "regions": [],
        "heatmaps": [],
    }


def _add_votes(image: Json, detections: Detections, class_index: int, votes: Votes, classes: Sequence[str]) -> None:
    """The class's heat map, and for each of its boxes the frames with the most votes for it, one from each video."""
    heatmap = b64encode(render_heatmap(votes.boxes).numpy().tobytes()).decode()
    image["heatmaps"].append([classes[class_index], heatmap])
    supports = pairwise_iou(rescale_boxes(detections.boxes, image["size"], (1, 1)), votes.boxes) > SAME_OBJECT_IOU
    for box, support in zip(image["boxes"], supports & (detections.classes == class_index)[:, None], strict=True):
        if not support.any():
            continue
        best_frames: dict[int, int] = {}
        sources = zip(votes.videos[support].tolist(), votes.frames[support].tolist(), strict=True)
        for (video, frame), _ in Counter(sources).most_common():
            best_frames.setdefault(video, frame)
        box["sources"] = list(best_frames.items())[:SOURCES_PER_BOX]


def _serialize_clusters(regions: MinedRegions, images: dict[int, Json]) -> list[list[tuple[str, list[float]]]]:
    """The best clusters, each as its members' image names and boxes."""
    clusters = []
    for rank in regions.clusters.unique()[:CLUSTERS]:
        cluster = regions[regions.clusters == rank]
        members = zip(cluster.images.tolist(), round_values(cluster.boxes, 3), strict=True)
        clusters.append([(images[index]["name"], box) for index, box in members if index in images][:CLUSTER_MEMBERS])
    return clusters


def _serialize_videos(
    results: RunResults, tracks: dict[str, FrameBoxes], images: Sequence[Json], image_store: ReviewImageStore
) -> list[Json]:
    """In the order of `tracks`, which is the one that numbers the votes' videos."""
    videos_by_name, voted_frames = {video.name: video for video in results.videos}, defaultdict[int, set[int]](set)
    for video_index, frame in (
        source for image in images for box in image["boxes"] for source in box.get("sources", ())
    ):
        voted_frames[video_index].add(frame)
    summaries = {
        name: {"label": row.name, "rejection": row.clips_rejected.get(name)}
        for row in results.summary.classes
        for name in (*row.clips_used, *row.clips_rejected)
    }

    def serialize_video(indexed_name: tuple[int, str]) -> Json:
        video_index, name = indexed_name
        video: Json = {"name": name, "digest": None, "strip": [], "frames": {}} | summaries.get(name, {})
        if video.get("rejection") == REJECTED_VIDEO:
            video["rejection"] = None  # The page takes this from the corrections, where it can be undone.
        try:
            return (
                video | _serialize_frames(videos_by_name[name], tracks[name], voted_frames[video_index], image_store)
                if name in videos_by_name
                else video
            )
        except UnreadableFileError:  # The video's rejection already reports this.
            return video

    return parallel_map(serialize_video, list(enumerate(tracks)), "Videos")


def _serialize_frames(video: Video, track: FrameBoxes, voted_frames: set[int], images: ReviewImageStore) -> Json:
    """`frames` maps a frame that has an image to its tracked boxes. `strip` lists those that show the tracks."""
    strip = sample_evenly(list(map(int, track)), TRACK_FRAMES) or list(UNTRACKED_FRAMES)
    digest, size = video.digest(), next(read_frames(video)).size
    written_frames = images.add_frames(video, digest, {*strip, *voted_frames})
    frames = {frame_index: track.get(str(frame_index), []) for frame_index in written_frames}
    return {
        "digest": digest,
        "size": size,
        "strip": [frame_index for frame_index in strip if frame_index in written_frames],
        "frames": frames,
    }


def round_values(values: Tensor, decimals: int) -> list[Any]:
    return values.double().round(decimals=decimals).tolist()
