import pytest
import torch
import torch.nn.functional as F
from sklearn.neighbors import KernelDensity

from track_transfer.features.pyramid import build_resampled_pyramid
from track_transfer.label_sources.video_evidence import compute_track_support, pool_support_by_object
from track_transfer.label_sources.window_transfer.matching import compute_template_shapes, transfer_boxes
from track_transfer.label_sources.window_transfer.voting import find_vote_modes
from track_transfer.search.window_codes import SMALL_JOB_FRAMES
from track_transfer.search.window_matching import Matches, match_windows
from track_transfer.search.windows import Windows
from track_transfer.settings import MatchingSettings, VotingSettings
from track_transfer.tracking.tracks import Tracks

CPU, SHAPE = torch.device("cpu"), (2, 3)


def make_pyramids(count):
    torch.manual_seed(0)
    return [build_resampled_pyramid(torch.randn(6 + index % 3, 9, 8), 3) for index in range(count)]


def match_by_convolution(template, pyramid):
    kernel, best = template.reshape(1, *SHAPE, -1).permute(0, 3, 1, 2), []
    for level in pyramid:
        maps = level.permute(2, 0, 1)[None]
        cosines = (F.conv2d(maps, kernel) / F.conv2d(maps.square(), torch.ones_like(kernel)).sqrt())[0, 0]
        y, x = divmod(int(cosines.argmax()), cosines.shape[1])
        height, width = level.shape[:2]
        best.append((float(cosines.max()), [x / width, y / height, (x + SHAPE[1]) / width, (y + SHAPE[0]) / height]))
    return max(best)


def test_exact_matching_equals_convolution():
    pyramids = make_pyramids(9)
    templates = F.normalize(torch.randn(5, 48))
    matches = match_windows(templates, Windows(pyramids, SHAPE, CPU), 3, "exact")
    for row, template in enumerate(templates):
        expected = sorted(
            ((*match_by_convolution(template, p), index) for index, p in enumerate(pyramids)), reverse=True
        )[:3]
        similarities, boxes, indices = zip(*expected, strict=True)
        assert matches.frames[row].tolist() == list(indices)
        torch.testing.assert_close(matches.similarities[row], torch.tensor(similarities))
        torch.testing.assert_close(matches.boxes[row], torch.tensor(boxes))


@pytest.mark.parametrize("frame_count", [2, 60, SMALL_JOB_FRAMES + 1])
@pytest.mark.parametrize("method", ["codes", "faiss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_approximate_search_has_high_recall(frame_count, method, dtype):
    """Like real features, these vary smoothly, and their windows have far more dimensions than the codes."""
    torch.manual_seed(0)
    smooth = F.interpolate(torch.randn(frame_count, 24, 3, 4), (12, 16), mode="bicubic").permute(0, 2, 3, 1)
    levels = smooth * 0.85 ** torch.arange(24)
    windows = Windows(
        [build_resampled_pyramid(level[index % 3 :], 3) for index, level in enumerate(levels)], SHAPE, CPU
    )
    templates = F.normalize(windows.get_vectors(torch.randint(len(windows), (80,))) + 0.02 * torch.randn(80, 144))
    exact, actual = (match_windows(templates, windows, 5, name, dtype) for name in ("exact", method))
    is_same = (exact.frames[..., None] == actual.frames[:, None]) & (
        exact.boxes[:, :, None] == actual.boxes[:, None]
    ).all(-1)
    assert is_same.any(2).float().mean() > (0.95 if dtype == torch.float32 else 0.9)
    torch.testing.assert_close(actual.similarities[:, 0], exact.similarities[:, 0], atol=5e-3, rtol=0)


def test_frame_smaller_than_template_still_has_window():
    matches = match_windows(F.normalize(torch.randn(1, 48)), Windows([[torch.randn(1, 3, 8)]], SHAPE, CPU), 20)
    assert matches.boxes.tolist() == [[[0, 0, 1, 1]]]


def test_templates_preserve_region_aspect_ratio():
    sizes = torch.tensor([[50.0, 50], [90, 50], [10, 400]])
    assert compute_template_shapes(sizes, MatchingSettings()).tolist() == [[4, 4], [3, 5], [6, 2]]


def test_boxes_transfer_with_translation_and_scale():
    region, window, tracked = torch.tensor([[100.0, 100, 140, 120], [10, 10, 30, 20], [5, 10, 40, 35]])
    assert transfer_boxes(region, window, tracked).tolist() == [90, 100, 160, 150]


def test_track_support_sums_overlap_times_similarity():
    left, right, half = [0.0, 0, 2, 2], [5.0, 0, 7, 2], [0.0, 0, 1, 2]
    matches = Matches(
        torch.tensor([[0, 1], [1, 0]]),
        torch.tensor([[left, right], [right, half]]),
        torch.tensor([[0.9, 0.5], [0.7, 0.6]]),
    )
    support = compute_track_support(torch.tensor([[left, right]] * 2), matches)
    torch.testing.assert_close(support, torch.tensor([[0.9 + 0.5 * 0.6, 0], [0, 0.5 + 0.7]]))


def test_boxes_on_one_object_share_their_support():
    whole, part, other, empty = [0.0, 0, 4, 4], [0.0, 0, 1, 1], [5.0, 0, 7, 2], [0.0, 0, 7, 4]
    frames = torch.zeros(1, dtype=torch.long)
    tracks = Tracks(frames, frames, torch.tensor([[whole, part, other, empty]]), torch.tensor([[1, 1, 1, 0.0]]), frames)
    assert pool_support_by_object(tracks, torch.tensor([[1.0, 3, 2, 9]]))[0, :3].tolist() == [3, 3, 2]


def make_two_clusters():
    torch.manual_seed(0)
    centers = torch.tensor([[20.0, 20, 120, 120]] * 60 + [[200.0, 50, 300, 150]] * 30)
    return (centers + 4 * torch.randn(90, 4))[torch.randperm(90)]


def test_modes_are_peaks_of_kernel_density():
    boxes = make_two_clusters()
    [modes] = find_vote_modes([boxes], VotingSettings(bandwidth=100, bandwidth_unit="squared_pixels"))
    assert (modes.boxes - torch.tensor([[20, 20, 120, 120], [200, 50, 300, 150]])).abs().max() < 2
    density = KernelDensity(bandwidth=10).fit(boxes)
    kernel_scale = len(boxes) * (2 * torch.pi * 100) ** 2
    torch.testing.assert_close(
        modes.votes, torch.tensor(density.score_samples(modes.boxes)).exp().float() * kernel_scale, rtol=1e-2, atol=0
    )
    perturbed = modes.boxes[0] + torch.cat([torch.eye(4), -torch.eye(4)])
    assert density.score_samples(perturbed).max() < density.score_samples(modes.boxes[:1])


def test_bandwidth_is_per_image_and_independent_of_batch():
    boxes = make_two_clusters()
    small, large, single = find_vote_modes([boxes / 10, boxes * 10, boxes[:1]], VotingSettings())
    torch.testing.assert_close(small.boxes * 100, large.boxes, rtol=1e-3, atol=0.5)
    torch.testing.assert_close(single.boxes, boxes[:1])


def test_modes_below_min_votes_are_dropped():
    assert [
        len(find_vote_modes([make_two_clusters()], VotingSettings(min_votes=votes))[0].boxes) for votes in (20, 40, 80)
    ] == [2, 1, 0]
