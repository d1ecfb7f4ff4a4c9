"""The modes of each class's votes, by image."""

from collections.abc import Sequence
from functools import partial

from track_transfer.features.image_dataset import ImageDataset
from track_transfer.label_sources.window_transfer.box_transfer import Votes
from track_transfer.label_sources.window_transfer.voting import Modes, find_vote_modes
from track_transfer.parallel import parallel_map
from track_transfer.settings import VotingSettings
from track_transfer.structures.boxes import rescale_boxes
from track_transfer.structures.tensor_table import group_rows_by_value

# For each class, its modes (in pixels) by image index.
ClassModes = list[dict[int, Modes]]


def find_class_modes(dataset: ImageDataset, votes: Sequence[Votes], settings: VotingSettings) -> ClassModes:
    return parallel_map(partial(_compute_image_modes, dataset, settings), votes, "Voting")


def _compute_image_modes(dataset: ImageDataset, settings: VotingSettings, votes: Votes) -> dict[int, Modes]:
    image_votes = {
        index: rescale_boxes(votes.boxes[rows], (1, 1), dataset.images[index].size)
        for index, rows in group_rows_by_value(votes.images)
    }
    return dict(zip(image_votes, find_vote_modes(list(image_votes.values()), settings), strict=True))
