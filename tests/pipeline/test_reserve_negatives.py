import numpy as np
import pytest
from PIL import Image

import track_transfer as tt
from track_transfer.datasets.tags import TaggedImage, TagTable
from track_transfer.features.image_dataset import load_image_dataset
from track_transfer.pipeline.workspace import resume_run

NEGATIVE_COUNT = 30


@pytest.fixture
def negative_names(project):
    """Adds NEGATIVE_COUNT negative images, more than any class has positives, and returns their names."""
    negative_names = [f"negative{index}.jpg" for index in range(NEGATIVE_COUNT)]
    for seed, name in enumerate(negative_names):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (96, 128, 3), np.uint8)).save(
            project / "images" / name
        )
    project.retag(dict.fromkeys(negative_names, ""))
    return negative_names


def test_labeling_subsamples_negatives_and_training_uses_all(project, negative_names):
    tags = list(project.tags().values())
    tagged, negatives = sum(tag not in ("", "?") for tag in tags), tags.count("")

    def count_feature_entries():
        return tt.cache(project / "fresh")["photos"].entries

    # Masks box every tag. On a random backbone, the region classifier may take some for wrong.
    project.run(cache="fresh", settings=["data.negatives=15", "candidates.enabled=false"])
    assert count_feature_entries() == tagged + 15
    assert project.boxes().keys() == project.tags().keys()
    tt.train(project / "run", device="cpu")
    assert count_feature_entries() == tagged + negatives
    refined = project.boxes("run/refined_gt.json")
    assert refined.keys() == project.tags().keys() and not any(refined[name] for name in negative_names)
    assert all({box[0] for box in refined[name]} == {tag} for name, tag in project.single_tagged().items())


def test_negative_sample_matches_largest_class_size_and_is_stable(project, negative_names):
    with resume_run(project / "run") as workspace:

        def sample_negatives(negatives):
            images = [TaggedImage(name, frozenset({"thing"})) for name in negative_names[:5]]
            images += [TaggedImage(name, frozenset()) for name in negatives]
            dataset = load_image_dataset(
                TagTable(project / "images", ("thing",), tuple(images)), workspace.extractor, negatives=2
            )
            return {image.name for image in dataset.images if not image.tags}

        assert len(before := sample_negatives(negative_names[6:])) == 5
        assert len(before - sample_negatives(negative_names[5:])) <= 1


def test_truncated_negative_is_skipped_regardless_of_sampling(project, negative_names):
    for name in negative_names:
        path = project / "images" / name
        path.write_bytes(path.read_bytes()[:-2000])
    for _ in "first", "again":
        assert set(project.run(settings=["data.negatives=15"]).skipped) == set(negative_names)
        assert not project.boxes().keys() & set(negative_names)
