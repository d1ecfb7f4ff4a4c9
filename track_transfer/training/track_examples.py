"""The videos' own frames as training examples, with the tracks as their boxes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from track_transfer.detectors.targets import TrainingTarget
from track_transfer.label_sources.video_evidence import VideoEvidence
from track_transfer.structures.boxes import Detections, box_area
from track_transfer.structures.image_labels import PRESENT, UNKNOWN, ImageLabels
from track_transfer.tracking.frame_views import make_frame_view
from track_transfer.training.training_module import TrainingExample
from track_transfer.utils.sampling import sample_evenly

# A tracked box is a label if its track's score, times the weight that its class's tracks earned, reaches this.
MIN_WEIGHT = 0.5
# And if its area lies between these quantiles of the class's labels in the images: parts and herds move too.
AREA_QUANTILES = (0.1, 0.9)


def build_track_examples(
    videos: Sequence[VideoEvidence],
    classes: Sequence[str],
    class_weights: Sequence[float],
    matched_tracks: Mapping[int, Tensor],
    labels: Sequence[ImageLabels],
    frames_per_video: int,
) -> list[TrainingExample]:
    """Objects that rest have no track, so nothing in these frames is trained as background.

    `matched_tracks` marks, by video index, the tracks (T x K) that match the user's boxes. In those videos they are the
    only labels, whatever the class's weight.
    """
    known = Detections.join([image.instances.to_detections().rescale(image.size, (1, 1)) for image in labels])
    examples = []
    for video_index, evidence in enumerate(videos):
        if evidence.rejection or (tracks := evidence.tracks) is None:
            continue
        class_index = classes.index(evidence.video.video.class_name)
        if not len(areas := box_area(known.boxes[known.classes == class_index])):
            continue
        low, high = areas.quantile(torch.tensor(AREA_QUANTILES))
        weights = tracks.quality * matched_tracks.get(video_index, class_weights[class_index])
        track_areas = box_area(tracks.boxes)
        is_label = tracks.is_object & (weights >= MIN_WEIGHT) & (track_areas >= low) & (track_areas <= high)
        tags = torch.full((len(classes),), UNKNOWN).index_fill(0, torch.tensor(class_index), PRESENT)
        for row in sample_evenly(is_label.any(1).nonzero()[:, 0].tolist(), frames_per_video):
            boxes = Detections.from_class(class_index, tracks.boxes[row, is_label[row]], weights[row, is_label[row]])
            target = TrainingTarget(tags, boxes, partial=torch.ones(len(classes), dtype=torch.bool))
            examples.append(TrainingExample(make_frame_view(evidence.video, int(tracks.frames[row])), target))
    return examples
