"""The first stage: from tagged images to discriminative regions."""

from track_transfer.errors import TrackTransferError
from track_transfer.mining.clusters import MinedRegions, mine_class
from track_transfer.mining.groups import sample_reference_images, split_positives
from track_transfer.mining.regions import RegionEncoder
from track_transfer.parallel import parallel_groups
from track_transfer.pipeline.image_list import write_image_list
from track_transfer.pipeline.run_directory import REGIONS_FILE, RunDirectory
from track_transfer.pipeline.workspace import Workspace
from track_transfer.structures.summary import ClassSummary, Summary
from track_transfer.utils.files import hash_values
from track_transfer.utils.sampling import make_generator

# The keys of regions.safetensors, in field order. They belong to the run format: a change needs a migration.
REGION_KEYS = ("photos", "boxes", "clusters")


def run_mine_stage(workspace: Workspace) -> Summary:
    run, config, dataset = workspace.run, workspace.config, workspace.dataset
    if not dataset.classes:
        raise TrackTransferError(f"The run has no class yet. Name one in `tt review {run.directory} --serve`.")
    key = get_mine_key(workspace)
    if stored_summary := run.get_finished_summary("mine", key):
        return Summary.model_validate(stored_summary | {"path": run / REGIONS_FILE})
    workspace.begin_stage("mine")

    classes = range(len(dataset.classes))
    is_mined = config.mining.clusters and dataset.has_positives
    mined = _mine_classes(workspace.regions) if is_mined else [MinedRegions() for _ in classes]
    write_image_list(run, dataset.all_images)
    write_mined_regions(run, mined)

    rows = [
        ClassSummary(name=dataset.classes[i], images=len(dataset.get_positives(i)), boxes=len(mined[i]))
        for i in classes
    ]
    summary = Summary(path=run / REGIONS_FILE, classes=rows, skipped=list(dataset.skipped))
    run.finish_stage("mine", key, summary)
    return summary


def get_mine_key(workspace: Workspace) -> str:
    config, proposals = workspace.config, workspace.given_proposals
    pooling = config.features.regions, config.features.warp_side
    key = hash_values(workspace.dataset.key, pooling, config.dump_sections("seed", "proposals", "mining"))
    return hash_values(key, proposals.key) if proposals else key


def _mine_classes(regions: RegionEncoder) -> list[MinedRegions]:
    dataset, config = regions.dataset, regions.config
    sample = sample_reference_images(dataset, config.mining)
    regions.precompute(sorted({*sample, *(index for index, image in enumerate(dataset.images) if image.tags)}))
    jobs = [
        split_positives(dataset.get_positives(class_index), config.mining)
        for class_index in range(len(dataset.classes))
    ]

    # Where every job would load the same images, they share one copy.
    uses_one_bank = len(sample) == len(dataset.images) and max(map(len, jobs)) == 1
    shared_bank = regions.load_bank(sample) if uses_one_bank else None

    def mine_group(class_index: int, group: list[int]) -> MinedRegions:
        negatives = [index for index in sample if class_index not in dataset.images[index].tags]
        bank = shared_bank or regions.load_bank(sorted(group + negatives))
        return mine_class(
            bank,
            group,
            config.mining,
            make_generator(config.seed, dataset.classes[class_index]),
            dataset.extractor.device,
        )

    return [MinedRegions.join(parts) for parts in parallel_groups(mine_group, jobs, "Mining")]


def write_mined_regions(run: RunDirectory, mined: list[MinedRegions]) -> None:
    stored = {
        f"{index}.{key}": column
        for index, regions in enumerate(mined)
        for key, column in zip(REGION_KEYS, (regions.images, regions.boxes, regions.clusters), strict=True)
    }
    run.write_tensors(REGIONS_FILE, stored)


def read_mined_regions(run: RunDirectory, class_count: int) -> list[MinedRegions]:
    stored = run.read_tensors(REGIONS_FILE)
    return [MinedRegions(*(stored[f"{index}.{name}"] for name in REGION_KEYS)) for index in range(class_count)]
