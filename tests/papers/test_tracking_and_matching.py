import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from track_transfer.config import Config
from track_transfer.datasets.frame_reader import open_frame_reader
from track_transfer.datasets.video_discovery import find_videos
from track_transfer.datasets.videos import read_frames
from track_transfer.errors import TrackTransferError
from track_transfer.label_sources.window_transfer.matching import Templates, WindowMatcher, compute_template_shapes
from track_transfer.papers.image_pyramids import ImagePyramids
from track_transfer.papers.proposal_tracks import ScoredProposals, compute_box_fit, find_groups, grow_track
from track_transfer.papers.selective_search import run_selective_search
from track_transfer.settings import MatchingSettings, ProposalSettings
from track_transfer.structures.boxes import pairwise_iou

PACKAGE = ProposalSettings(method="selectivesearch_package", long_side=100)


def make_two_object_proposals(frames=9):
    """In frame t, proposal t % 3 is a high-scoring object, the next a lower-scoring one, and the last clutter."""
    boxes = torch.tensor([[0, 0, 0.3, 0.3], [0.4, 0.4, 0.7, 0.7], [0.8, 0.8, 1, 1]])
    roles = (torch.arange(3) - torch.arange(frames)[:, None]) % 3
    noise = torch.randn(frames, 3, 8, generator=torch.Generator().manual_seed(0))
    descriptors = F.normalize(torch.eye(8)[roles] + 0.05 * noise, dim=-1)
    return ScoredProposals(boxes[roles], descriptors, torch.tensor([0.5, 0.4, 0.1])[roles]), roles


def test_box_fit_scores_tight_partial_and_loose_boxes():
    mask = torch.zeros(1, 4, 8)
    mask[0, 1:3, 2:6] = 1
    boxes = torch.tensor([[[0.25, 0.25, 0.75, 0.75], [0.25, 0.25, 0.4375, 0.75], [0, 0, 1, 1], [0, 0, 0.25, 1]]])
    assert compute_box_fit(mask, boxes)[0].tolist() == pytest.approx([1, 3 / 8, 0.5, 0], abs=1e-5)


def test_proposal_groups_are_distinct_and_sorted_by_objectness():
    proposals, roles = make_two_object_proposals()
    groups = find_groups(proposals, 9)
    assert [{int(roles[frame, member]) for frame, member in group.items()} for group in groups] == [{0}, {1}, {2}]
    assert all(len(group) == 3 for group in groups)


def test_track_does_not_switch_to_higher_scoring_object():
    proposals, roles = make_two_object_proposals()
    static_boxes = torch.tensor([[0, 0, 0.3, 0.3], [0.4, 0.4, 0.7, 0.7], [0.8, 0.8, 1, 1]]).expand(9, -1, -1)
    permuted = ScoredProposals(static_boxes, proposals.descriptors, proposals.objectness)  # Only descriptors differ.
    assert grow_track(permuted, {4: 2}).equal((roles == 1).nonzero()[:, 1])


def test_templates_have_about_48_cells():
    sizes = torch.tensor([[100.0, 100], [400, 300], [100, 300], [900, 10]])
    shapes = compute_template_shapes(sizes, Config.load("track_and_transfer").matching)
    assert shapes.tolist() == [[7, 7], [6, 8], [12, 4], [4, 12]]


def test_blockwise_frame_search_returns_expected_windows(extractor, monkeypatch):
    monkeypatch.setattr(ImagePyramids, "block_cells", 40)
    generator = torch.Generator().manual_seed(0)
    frames, template = torch.randn(7, 4, 5, 16, generator=generator), torch.randn(2, 2, 16, generator=generator)
    for frame, noise in (6, 0), (1, 0.2), (3, 0.5):
        frames[frame, 2:, 1:3] = template + noise * frames[frame, 2:, 1:3]
    templates = Templates({(2, 2): torch.tensor([0])}, {(2, 2): F.normalize(template.reshape(1, -1))})
    matcher = WindowMatcher(extractor, ImagePyramids(extractor, None, 80, 1), MatchingSettings())
    matches = matcher.match(templates, [[frame] for frame in frames], 3)
    assert matches.frames.tolist() == [[6, 1, 3]]
    torch.testing.assert_close(matches.boxes[0], torch.tensor([0.2, 0.5, 0.6, 1]).expand(3, -1))


def test_frame_reader_supports_random_access(demo_dataset):
    video = find_videos(demo_dataset.videos)[0]
    expected, read_frame = [frame.read_pixels() for frame in read_frames(video)], open_frame_reader(video)
    assert all(np.array_equal(read_frame(index), expected[index]) for index in (3, 9, 9, 0))


def test_selectivesearch_package_finds_rectangle():
    pytest.importorskip("selectivesearch")
    image = np.full((80, 100, 3), 200, np.uint8)
    image[20:60, 10:60] = 200, 0, 0
    assert pairwise_iou(run_selective_search(image, PACKAGE), torch.tensor([[0.1, 0.25, 0.6, 0.75]])).max() > 0.85


def test_missing_selectivesearch_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "selectivesearch", None)
    with pytest.raises(TrackTransferError, match="pip install selectivesearch"):
        run_selective_search(np.zeros((80, 100, 3), np.uint8), PACKAGE)
