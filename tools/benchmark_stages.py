"""Window matching, proposals and voting on a run's real features, each beside the usual library's way."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from baselines import find_modes_with_sklearn, match_by_convolution, match_by_flat_index
from benchmark_data import Benchmark, print_header, print_row
from timing import ResourceUsage, time_call
from torch import Tensor

import track_transfer as tt
from track_transfer.datasets.coco_reader import read_coco_annotations
from track_transfer.datasets.images import read_image
from track_transfer.label_sources.window_transfer.voting import find_vote_modes
from track_transfer.labeling.evidence import Evidence
from track_transfer.papers.selective_search import run_selective_search
from track_transfer.pipeline.mine_stage import read_mined_regions
from track_transfer.pipeline.run_directory import EVIDENCE_FILE
from track_transfer.pipeline.transfer_sources import create_matcher
from track_transfer.pipeline.workspace import Workspace, resume_run
from track_transfer.proposals.grouping import group_tokens
from track_transfer.search.window_index import is_faiss_usable
from track_transfer.search.window_matching import Matches, match_windows
from track_transfer.search.windows import Windows
from track_transfer.settings import ProposalSettings
from track_transfer.structures.boxes import pairwise_iou, rescale_boxes
from track_transfer.utils.devices import limit_library_threads
from track_transfer.utils.sampling import sample_evenly

SHAPE, TOP = (4, 4), 20
# Templates and frames: about one class's job, and one ten times as large each way.
MATCHING_SIZES = ((400, 100), (4000, 1000))
CHECKED_TEMPLATES = 200
PROPOSALS, SEARCHED_IMAGES = 300, 20
VOTING_IMAGES = (20, 500)


def time_stages(bench: Benchmark, scratch: Path, device: torch.device) -> None:
    run = bench.work / "labels"
    tt.run(bench.images, bench.tags, bench.videos, out=run, train=False, cache=bench.cache, device=str(device))
    print_header("stage, on one core", "size", "seconds", "added GB", "baseline", "times as fast", "recall")
    # One task a core is how the pipeline runs them.
    with resume_run(run, device=str(device)) as workspace, limit_library_threads():
        _time_matching(workspace)
        _time_proposals(workspace, bench)
        _time_voting(workspace)


def _print_comparison(stage: str, size: str, cost: ResourceUsage, baseline: float, recall: float | None = None) -> None:
    shown = "" if recall is None else 100 * recall
    print_row(stage, size, f"{cost.seconds:.3f}", cost.gigabytes, f"{baseline:.3f}", baseline / cost.seconds, shown)


def _time_matching(workspace: Workspace) -> None:
    matcher, device = (
        create_matcher(workspace),
        workspace.extractor.device,
    )
    mined = read_mined_regions(workspace.run, len(workspace.dataset.classes))
    by_shape = (matcher.build_templates(workspace.dataset, regions).vectors for regions in mined)
    all_templates = torch.cat([vectors[SHAPE] for vectors in by_shape if SHAPE in vectors])
    segments = ((video, video.load_segment(0)) for video in workspace.videos if not video.problem)
    all_frames = [
        p
        for video, segment in segments
        for p in matcher.pyramids.build_for_frames(video, segment, range(len(segment.frames)))
    ]

    def match(templates: Tensor, frames: Sequence[Sequence[Tensor]], method: str) -> Matches:
        return match_windows(templates, Windows(frames, SHAPE, device), TOP, method, workspace.extractor.dtype)

    for template_count, frame_count in MATCHING_SIZES:
        templates, frames = (
            torch.stack(sample_evenly(all_templates, template_count)),
            sample_evenly(all_frames, frame_count),
        )
        baselines: list[Callable[[], object]] = [partial(match_by_convolution, templates, frames, SHAPE, TOP, device)]
        if device.type == "cuda" and is_faiss_usable(device):
            baselines.append(partial(match_by_flat_index, templates, Windows(frames, SHAPE, device), TOP))
        baseline = min(time_call(call, repeats=1 if device.type == "cpu" else 3)[1].seconds for call in baselines)
        step = max(1, len(templates) // CHECKED_TEMPLATES)
        exact = match(templates[::step], frames, "exact")
        for method in "auto", "faiss":
            matches, cost = time_call(partial(match, templates, frames, method), repeats=2)
            same_frame = exact.frames[:, :, None] == matches.frames[::step, None]
            same = same_frame & (exact.boxes[:, :, None] == matches.boxes[::step, None]).all(-1)
            size = f"{len(templates)} templates, {len(frames)} frames"
            _print_comparison(f"window matching, `{method}`", size, cost, baseline, float(same.any(2).float().mean()))


def _time_proposals(workspace: Workspace, bench: Benchmark) -> None:
    """Grouping is given the image's features, which every later stage needs anyway."""
    truth = {Path(image.name).name: image.annotations for image in read_coco_annotations(bench.truth).images}
    dataset = workspace.dataset
    indices = [index for index, image_record in enumerate(dataset.images) if image_record.tags]
    tokens = [dataset.load_features(index).tokens for index in indices]
    proposals, cost = time_call(lambda: [group_tokens(grid, PROPOSALS) for grid in tokens])
    overlaps = []
    for boxes, image_record in zip(proposals, (dataset.images[index] for index in indices), strict=True):
        objects = torch.tensor(
            [annotation.box for annotation in truth[Path(image_record.name).name] if not annotation.difficult]
        ).reshape(-1, 4)
        overlaps.append(pairwise_iou(objects, rescale_boxes(boxes, (1, 1), image_record.size)).amax(1))
    images = [read_image(dataset.images[index].path).pixels for index in sample_evenly(indices, SEARCHED_IMAGES)]
    settings = ProposalSettings(method="selective_search")
    baseline = time_call(lambda: [run_selective_search(pixels, settings) for pixels in images])[1].seconds / len(images)
    each = ResourceUsage(cost.seconds / len(indices), cost.gigabytes)
    _print_comparison(
        "proposals", f"{PROPOSALS} boxes, one image", each, baseline, float((torch.cat(overlaps) >= 0.5).float().mean())
    )


def _time_voting(workspace: Workspace) -> None:
    evidence, settings = (
        Evidence.from_tensors(workspace.run.read_tensors(EVIDENCE_FILE), len(workspace.dataset.classes)),
        workspace.config.voting,
    )
    all_ballots = [
        rescale_boxes(votes.boxes[votes.images == index], (1, 1), workspace.dataset.images[index].size)
        for votes in evidence.votes
        for index in votes.images.unique().tolist()
    ]
    for count in VOTING_IMAGES:
        ballots = sample_evenly(all_ballots, count)
        baseline = time_call(partial(find_modes_with_sklearn, ballots, settings))[1].seconds
        _print_comparison(
            "Hough voting",
            f"{len(ballots)} images",
            time_call(partial(find_vote_modes, ballots, settings), 2)[1],
            baseline,
        )
