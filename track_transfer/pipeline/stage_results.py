"""What `Stages` returns. Boxes are corners (x1, y1, x2, y2) in pixels of the upright image or frame."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from track_transfer.datasets.videos import Video
from track_transfer.structures.boxes import Detections
from track_transfer.utils.sampling import sample_evenly
from track_transfer.visualization.box_grids import COLUMNS, read_frame_thumbnails, read_thumbnail, render_grid

PLOTTED_IMAGES = 8


@dataclass(frozen=True, eq=False)
class ImageBoxes(Mapping[str, Detections]):
    """A mapping from image names to their boxes, whose class indices refer to `classes`."""

    classes: tuple[str, ...]
    detections: Mapping[str, Detections] = field(repr=False)
    image_paths: Mapping[str, Path] = field(repr=False)

    def __getitem__(self, name: str) -> Detections:
        return self.detections[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.detections)

    def __len__(self) -> int:
        return len(self.detections)

    def plot(self, images: Sequence[str] | None = None, max_boxes: int = 20) -> Image.Image:
        """The `max_boxes` highest-scoring boxes of `images`, by default of a sample of those that have boxes."""
        if images is None:
            images = sample_evenly([name for name in self if len(self[name])] or list(self), PLOTTED_IMAGES)
        cells = []
        for name in images:
            best = self[name][self[name].scores.argsort(descending=True, stable=True)[:max_boxes]]
            rows = zip(best.classes.tolist(), best.scores.tolist(), strict=True)
            labels = [f"{self.classes[index]} {score:.2f}" for index, score in rows]
            cells.append(read_thumbnail(self.image_paths[name]).draw_boxes(best, labels))
        return render_grid(cells)


@dataclass(frozen=True)
class Clusters:
    """One class's N mined regions: their image names, N x 4 `boxes`, and the `ranks` of their clusters, 0 first."""

    images: list[str]
    boxes: Tensor
    ranks: Tensor
    image_paths: Mapping[str, Path] = field(repr=False)

    def plot(self, max_regions: int = 12) -> Image.Image:
        """Up to a row of members from each of the best clusters, with one color for each cluster."""
        ranks = self.ranks.unique()[:max_regions]
        rows = [row for rank in ranks for row in (self.ranks == rank).nonzero()[:COLUMNS, 0].tolist()]
        cells = []
        for row in rows[:max_regions]:
            rank, thumbnail = int(self.ranks[row]), read_thumbnail(self.image_paths[self.images[row]])
            cells.append(thumbnail.draw_boxes(_color_boxes(self.boxes[row, None], rank), [f"cluster {rank}"]))
        return render_grid(cells)


@dataclass(frozen=True)
class VideoTracks:
    """N tracked boxes on the analyzed frames: `frames` (numbers from 0), `boxes` (N x 4), `scores` and `track_ids`.

    The IDs count from 0 within the video. `rejection` says why the video is not used, if it is not.
    """

    video: Video
    frames: Tensor
    boxes: Tensor
    scores: Tensor
    track_ids: Tensor
    rejection: str | None

    def plot(self, max_frames: int = PLOTTED_IMAGES) -> Image.Image:
        """An even sample of the frames that have a box, with one color for each track."""
        frame_numbers, cells = sample_evenly(self.frames.unique().tolist() or [0], max_frames), []
        for number, thumbnail in read_frame_thumbnails(self.video, frame_numbers).items():
            detections = Detections(self.boxes, self.track_ids, self.scores)[self.frames == number]
            cells.append(thumbnail.draw_boxes(detections, [f"track {index}" for index in detections.classes.tolist()]))
        return render_grid(cells)


@dataclass(frozen=True)
class RegionMatches:
    """One class's N matches, the best first, each of a mined region in an image to a window in a video frame.

    `regions` and `windows` are N x 4, `frames` holds frame numbers, and `scores` cosine similarities.
    """

    images: list[str]
    regions: Tensor
    videos: list[str]
    frames: Tensor
    windows: Tensor
    scores: Tensor
    image_paths: Mapping[str, Path] = field(repr=False)
    video_files: Mapping[str, Video] = field(repr=False)

    def plot(self, max_matches: int = 6) -> Image.Image:
        """The best match of each image, the highest scores first: the region, and the window to its right."""
        best_rows: dict[str, int] = {}
        for row, name in enumerate(self.images):
            best_rows.setdefault(name, row)
        rows, cells = list(best_rows.values())[:max_matches], []
        frames = {
            name: read_frame_thumbnails(
                self.video_files[name], [int(self.frames[row]) for row in rows if self.videos[row] == name]
            )
            for name in {self.videos[row] for row in rows}
        }
        for color, row in enumerate(rows):
            image, frame = self.image_paths[self.images[row]], frames[self.videos[row]][int(self.frames[row])]
            cells.append(read_thumbnail(image).draw_boxes(_color_boxes(self.regions[row, None], color), ["region"]))
            cells.append(frame.draw_boxes(_color_boxes(self.windows[row, None], color), [f"{self.scores[row]:.2f}"]))
        return render_grid(cells)


@dataclass(frozen=True)
class ClassVotes:
    """One class's N votes: the tracked box of a video frame, transferred to N x 4 `boxes` in `images`.

    `modes` holds each image's mean-shift modes, the strongest first.
    """

    images: list[str]
    boxes: Tensor
    videos: list[str]
    frames: Tensor
    modes: ImageBoxes

    def plot(self, images: Sequence[str] | None = None, max_votes: int = 40) -> Image.Image:
        """A sample of each image's votes, under its strongest mode."""
        cells = []
        for name in sample_evenly(list(self.modes), PLOTTED_IMAGES) if images is None else images:
            rows = sample_evenly([row for row, image in enumerate(self.images) if image == name], max_votes)
            mode = self.modes.get(name, Detections())[:1]
            detections = Detections.join([_color_boxes(self.boxes[rows], len(self.modes.classes)), mode])
            labels = [""] * len(rows) + [f"mode {score:.2f}" for score in mode.scores.tolist()]
            cells.append(read_thumbnail(self.modes.image_paths[name]).draw_boxes(detections, labels))
        return render_grid(cells)


def _color_boxes(boxes: Tensor, color_index: int) -> Detections:
    return Detections.from_class(color_index, boxes, torch.zeros(len(boxes)))
