from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from track_transfer.label_sources.video_evidence import VideoEvidence
from track_transfer.label_sources.window_transfer.box_matching import find_matched_tracks
from track_transfer.label_sources.window_transfer.box_transfer import SearchedFrames, compute_votes
from track_transfer.label_sources.window_transfer.matching import WindowMatcher
from track_transfer.label_sources.window_transfer.voting import find_vote_modes
from track_transfer.settings import MatchingSettings, VotingSettings
from track_transfer.structures.boxes import Detections, pairwise_iou
from track_transfer.tracking.tracks import Tracks


def test_small_regions_receive_box_of_matching_track():
    torch.manual_seed(0)
    frame, image = F.normalize(torch.randn(2, 16, 16, 8), dim=-1)
    image[2:4, 4:6], image[10:12, 8:10] = frame[6:8, 0:2], frame[12:14, 12:14]
    regions = SimpleNamespace(images=torch.tensor([0, 0]), boxes=torch.tensor([[4, 2, 6, 4], [8, 10, 10, 12]]) / 16)
    tracked = torch.tensor([[[12, 12, 13, 14], [5, 5, 7, 7], [0, 6, 2, 7]]]) / 16
    matcher = WindowMatcher(
        SimpleNamespace(device=torch.device("cpu"), dtype=torch.float32),
        SimpleNamespace(build_for_image=lambda dataset, index: [image], block_cells=1000),
        MatchingSettings(search="exact"),
    )
    templates = matcher.build_templates(SimpleNamespace(images=[SimpleNamespace(size=(224, 224))]), regions, True)
    frames = SearchedFrames([[frame]], tracked, torch.tensor([0]), torch.tensor([0]), torch.tensor([True]))
    votes = compute_votes(regions, templates, frames, matcher)
    torch.testing.assert_close(votes.boxes * 16, torch.tensor([[4.0, 2, 6, 3], [8, 10, 9, 12]]))


@pytest.mark.parametrize(("match_count", "expected_frames"), [(1, [30]), (2, [30, 10]), (20, [30, 10, 20])])
def test_region_votes_once_for_each_of_its_best_frames(match_count, expected_frames):
    torch.manual_seed(0)
    image, regions = (
        torch.randn(4, 4, 8),
        SimpleNamespace(images=torch.tensor([0]), boxes=torch.tensor([[0.0, 0, 1, 1]])),
    )
    pyramids = [[image + noise * torch.randn(4, 4, 8)] for noise in (0.3, 1, 0)]
    matcher = WindowMatcher(
        SimpleNamespace(device=torch.device("cpu"), dtype=torch.float32),
        SimpleNamespace(build_for_image=lambda dataset, index: [image], block_cells=1000),
        MatchingSettings(matches=match_count),
    )
    templates = matcher.build_templates(SimpleNamespace(images=[SimpleNamespace(size=(224, 224))]), regions)
    boxes, frame_indices = regions.boxes.expand(3, 1, 4), torch.tensor([10, 20, 30])
    frames = SearchedFrames(pyramids, boxes, torch.zeros(3).long(), frame_indices, torch.zeros(3).bool())
    assert compute_votes(regions, templates, frames, matcher).frames.tolist() == expected_frames


def test_voting_finds_100_small_objects():
    torch.manual_seed(0)
    corners = torch.cartesian_prod(*[torch.arange(10.0) * 30] * 2)
    expected = torch.cat([corners, corners + 24], 1)
    votes = expected.repeat(12, 1) + 2 * torch.randn(1200, 4)
    [modes] = find_vote_modes([votes], VotingSettings().model_copy(update={"modes": None}))
    assert len(modes.boxes) == 100
    assert pairwise_iou(expected, modes.boxes).amax(1).min() > 0.75


def test_user_box_selects_all_frames_of_the_track_that_it_matches():
    torch.manual_seed(0)
    frame, image = F.normalize(torch.randn(2, 16, 16, 8), dim=-1)
    image[2:4, 4:6] = frame[6:8, 0:2]
    matching, other = [0, 6, 2, 8], [12, 12, 14, 14]
    # Only the second frame is searched. In the first, the two tracks are elsewhere and in the other's column.
    boxes = torch.tensor([[[9, 9, 11, 11], [3, 6, 5, 8]], [matching, other]]) / 16
    zeros = torch.zeros(2).long()
    tracks = Tracks(torch.tensor([0, 8]), zeros, boxes, torch.ones(2, 2), zeros, torch.tensor([[5, 7], [7, 5]]))
    segment = SimpleNamespace(frames=tracks.frames)
    video = SimpleNamespace(video=SimpleNamespace(class_name="pig"), shots=[0], load_segment=lambda index: segment)
    matcher = WindowMatcher(
        SimpleNamespace(device=torch.device("cpu"), dtype=torch.float32),
        SimpleNamespace(
            build_for_image=lambda dataset, index: [image],
            build_for_frames=lambda video, segment, rows: [[frame]],
            block_cells=1000,
        ),
        MatchingSettings(search="exact", frames_per_clip=1),
    )
    dataset = SimpleNamespace(classes=("pig",), images=[SimpleNamespace(size=(16, 16))] * 2)
    user_boxes = [Detections(), Detections(torch.tensor([[4.0, 2, 6, 4]]), zeros[:1], torch.ones(1))]

    matched = find_matched_tracks(dataset, user_boxes, [VideoEvidence(video, tracks)], matcher)

    assert matched[0].tolist() == [[False, True], [True, False]]
