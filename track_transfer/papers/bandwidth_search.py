"""Each class's voting bandwidth, chosen without ground truth (Track and Transfer, section 4, implementation details).

An R-CNN is trained on the boxes of each candidate, and the selected tracks serve as the validation set.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from track_transfer.config import Config
from track_transfer.detectors.nms import apply_nms
from track_transfer.evaluation.detections import compute_average_precision
from track_transfer.features.image_dataset import ImageDataset
from track_transfer.label_sources.video_evidence import VideoEvidence
from track_transfer.label_sources.window_transfer.box_transfer import Votes
from track_transfer.label_sources.window_transfer.modes import ClassModes, find_class_modes
from track_transfer.labeling.fusion import fuse_masks_and_votes
from track_transfer.papers.proposal_detection import create_proposer
from track_transfer.papers.rcnn import margins_to_scores
from track_transfer.papers.rcnn_training import build_untrained_detector, fit_svms, load_pretrained_features
from track_transfer.parallel import parallel_map
from track_transfer.structures.boxes import Detections
from track_transfer.tracking.frame_views import make_frame_view
from track_transfer.utils.sampling import sample_evenly


def search_bandwidths(
    dataset: ImageDataset, votes: Sequence[Votes], videos: Sequence[VideoEvidence], config: Config
) -> tuple[ClassModes, list[str]]:
    """Each class's modes at the best of `voting.candidates`, and a note that names it. `videos` are accepted ones."""
    bandwidths = config.voting.candidates
    candidate_modes = [
        find_class_modes(dataset, votes, config.voting.model_copy(update={"bandwidth": bandwidth}))
        for bandwidth in bandwidths
    ]
    if len(candidate_modes) == 1:
        return candidate_modes[0], []
    candidates = [
        [
            fuse_masks_and_votes(dataset, index, modes, {}).instances.to_detections().rescale(image.size, (1, 1))
            for index, image in enumerate(dataset.images)
        ]
        for modes in candidate_modes
    ]
    best_indices = select_bandwidths(dataset, candidates, videos, config)
    chosen = ", ".join(
        f"{name} {bandwidths[candidate_index]:g}"
        for name, candidate_index in zip(dataset.classes, best_indices, strict=True)
    )
    modes = [candidate_modes[candidate_index][index] for index, candidate_index in enumerate(best_indices)]
    return modes, [f"Bandwidths: {chosen}"]


def select_bandwidths(
    dataset: ImageDataset, candidates: Sequence[Sequence[Detections]], videos: Sequence[VideoEvidence], config: Config
) -> list[int]:
    """For each class, which candidate is best. A candidate holds every image's boxes, in fractions of it."""
    extractor, classes = dataset.extractor, dataset.classes
    head = build_untrained_detector(dataset, config).network.rcnn
    features = load_pretrained_features(dataset, head, config)
    svms = [fit_svms(features, features.build_examples(labels)) for labels in candidates]

    @torch.no_grad()
    def detect_in_video(video: VideoEvidence) -> list[tuple[Tensor, list[Detections]]]:
        """For some frames, the tracked box and each candidate's detections of the video's class."""
        assert video.tracks is not None
        class_index = classes.index(video.video.video.class_name)
        proposer, results = create_proposer(config.proposals), []
        for row in sample_evenly(video.tracks.has_box.nonzero()[:, 0].tolist(), config.voting.validation_frames):
            view = make_frame_view(video.video, int(video.tracks.frames[row]))
            proposals = proposer(view.pixels, view.tokens)
            fc7 = head.extract_features(extractor.backbone, [view], [proposals])[1].cpu()
            scores = (margins_to_scores(F.linear(fc7, *svm))[:, class_index, None] for svm in svms)
            detections = [
                apply_nms(class_scores, proposals[:, None], config.detector.nms, 0, merge=False)
                for class_scores in scores
            ]
            results.append((video.tracks.chosen_boxes[row, None], detections))
        return results

    video_results = parallel_map(detect_in_video, videos, "Comparing bandwidths")

    def select_candidate(name: str) -> int:
        frames = [
            frame
            for video, video_frames in zip(videos, video_results, strict=True)
            if video.is_usable_for(name)
            for frame in video_frames
        ]
        return max(
            range(len(candidates)),
            key=lambda candidate_index: compute_average_precision(
                [(detections[candidate_index], track_box) for track_box, detections in frames]
            ),
        )

    return [select_candidate(name) for name in classes]
