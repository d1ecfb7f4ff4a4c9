"""The region learner on made-up token maps, in which each kind of thing is one direction and its boxes are known."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import roc_auc_score

from track_transfer.label_sources import name_detector
from track_transfer.label_sources.background_subtraction import subtract_background
from track_transfer.label_sources.mil import compute_tag_auc, run_mil
from track_transfer.label_sources.saliency import compute_saliency_map
from track_transfer.label_sources.scenery import find_scenery
from track_transfer.labeling.assessment import assess_classes, split_folds
from track_transfer.labeling.corrections import ReviewStatus
from track_transfer.labeling.predicted_labels import find_doubtful_tags, predict_regions, select_labels
from track_transfer.labeling.region_labeling import RegionLearner
from track_transfer.labeling.source_evidence import VideoSources
from track_transfer.proposals.candidates import Candidates
from track_transfer.settings import CandidateSettings
from track_transfer.structures.boxes import Detections, pairwise_iou, scale_boxes
from track_transfer.structures.image_labels import ImageLabels, LabelSource
from track_transfer.utils.cache import Cache

GRID, CHANNELS, SIDE = 24, 16, 240
TARGET, CLUTTER, FLOOR = 0, 1, 2
# Every other cell along both axes: 144 slots.
SLOTS = torch.cartesian_prod(*[torch.arange(0, GRID, 2)] * 2)
SLOT_BOXES = torch.cat([SLOTS, SLOTS + 1], 1) / GRID


def draw_tokens(generator, target_count, clutter_count=6):
    """Returns the map, and the slots of the targets and of all things."""
    kinds, slots = torch.full((GRID, GRID), FLOOR), torch.randperm(len(SLOTS), generator=generator)
    slots = slots[: target_count + clutter_count]
    kinds[SLOTS[slots, 1], SLOTS[slots, 0]] = torch.tensor([TARGET] * target_count + [CLUTTER] * clutter_count)
    noise = 0.05 * torch.randn(GRID, GRID, CHANNELS, generator=generator)
    return F.normalize(F.one_hot(kinds, CHANNELS) + noise, dim=2), slots[:target_count], slots


class Scenes:
    """A dataset and a candidate generator in one. Clutter is as object-like as the targets."""

    classes = ("thing",)
    extractor = SimpleNamespace(tiles=1, cache=None)

    def __init__(self, target_counts, tags=None):
        generator = torch.Generator().manual_seed(0)
        self.scenes = [draw_tokens(generator, count) for count in target_counts]
        self.images = [
            SimpleNamespace(
                name=f"{index}.jpg",
                size=(SIDE, SIDE),
                group="",
                is_untagged=False,
                classes=frozenset([0] if tag else []),
            )
            for index, tag in enumerate(tags or target_counts)
        ]
        self.learner = RegionLearner(self, self, VideoSources({}, [{}]), CandidateSettings(sources=("mil",)))

    def load_features(self, index):
        return SimpleNamespace(tokens=self.scenes[index][0])

    def load(self, dataset, index):
        objectness = torch.full((len(SLOTS),), -5.0).index_fill(0, self.scenes[index][2], -1.0)
        return Candidates(SLOT_BOXES, objectness, torch.zeros(len(SLOTS), 0), torch.zeros(len(SLOTS), 2))

    def embed_names(self, names, cache):
        return torch.zeros(len(names), 0)

    def get_boxes(self, index):
        return SIDE * SLOT_BOXES[self.scenes[index][1]]

    def label(self, boxed=(), scale=1.0):
        """`boxed` lists the images that the user has boxed, with boxes `scale` times the true size."""
        self.statuses = [ReviewStatus()] * len(self.images)
        for index in boxed:
            boxes = scale_boxes(self.get_boxes(index), scale)
            checked = Detections.from_class(0, boxes, torch.ones(len(boxes)))
            self.statuses[index] = ReviewStatus(checked, settled=frozenset([0]))
        self.model = self.learner.fit(self.statuses)
        detections = predict_regions(self, range(len(self.images)), self, self.model.classifier, 0.45)
        self.detections = [image.rescale((1, 1), (SIDE, SIDE)) for image in detections]
        self.tags = [ImageLabels.from_tags(image.size, image.classes, 1) for image in self.images]
        return select_labels(self.tags, self.detections, LabelSource.REGION_CLASSIFIER)

    def assess(self):
        return assess_classes(self.learner, self.model, self.statuses, self.detections, 0.45)[0]


def to_sorted_boxes(boxes):
    return sorted(boxes.round().tolist())


def test_tags_separate_targets_from_clutter_in_images_of_up_to_100_objects():
    scenes = Scenes([100, 1, 2, 5, 30, 3, 1, 2] + [0] * 8)
    for index, labels in enumerate(scenes.label()):
        assert to_sorted_boxes(labels.instances.boxes) == to_sorted_boxes(scenes.get_boxes(index))
    assert scenes.model.diagnostics[0].tag_auc == 1
    assert scenes.assess().rating == "unverified"


def test_easy_tags_do_not_turn_unlikely_candidates_into_labels():
    scenes = Scenes([6] * 10 + [0] * 10)
    load_candidates = scenes.load

    def load_with_parts(dataset, index):
        """Half of the targets stand for parts of an object: as typical of the class, but far less object-like."""
        candidates = load_candidates(dataset, index)
        candidates.objectness[scenes.scenes[index][1][3:]] = -4
        return candidates

    scenes.load = load_with_parts
    for index, labels in enumerate(scenes.label()[:10]):
        assert to_sorted_boxes(labels.instances.boxes) == to_sorted_boxes(scenes.get_boxes(index)[:3])


def test_wrong_tag_gets_no_box_and_missing_tag_is_listed():
    counts = [0, 3] + [2] * 14 + [0] * 14
    scenes = Scenes(counts, tags=[1, 0, *counts[2:]])
    labels = scenes.label()
    assert [len(image.instances) for image in labels] == [0, 0, *counts[2:]]
    assert not labels[0].exhaustive[0]
    is_wrong, is_missing = find_doubtful_tags(scenes.detections, torch.stack([tags.presence for tags in scenes.tags]))
    assert (is_wrong.nonzero().tolist(), is_missing.nonzero().tolist()) == ([[0, 0]], [[1, 0]])


def test_tags_unrelated_to_the_images_are_rated_poor():
    scenes = Scenes([2, 2, 0, 0] * 10, tags=[1, 0] * 20)
    scenes.label()
    quality = scenes.assess()
    assert quality.rating == "poor"
    assert "held-out tags" in quality.reason


def test_user_boxes_choose_the_class_and_its_extent_without_negatives():
    scenes = Scenes([8] * 12)
    labels = scenes.label(boxed=range(6), scale=1.4)
    for index in range(6, 12):
        overlaps = pairwise_iou(scale_boxes(scenes.get_boxes(index), 1.4), labels[index].instances.boxes)
        assert overlaps.shape == (8, 8)
        assert overlaps.amax(1).min() > 0.8
    quality = scenes.assess()
    assert (quality.rating, quality.precision.value, quality.recall.value) == ("good", 1, 1)
    assert set(quality.suggested_images) < {f"{index}.jpg" for index in range(6, 12)}


def test_untagged_class_stays_unknown_only_where_the_model_is_unsure():
    boxes = torch.tensor([[0.0, 0, 1, 1]]).expand(3, 4)
    detections = Detections(boxes, torch.arange(3), torch.tensor([0.9, 0.3, 0.1]))
    [labels] = select_labels([ImageLabels.from_tags((1, 1), None, 3)], [detections], LabelSource.REGION_CLASSIFIER)
    assert (labels.presence.tolist(), labels.exhaustive.tolist()) == ([1, -1, 0], [True, False, True])
    assert (labels.instances.classes.tolist(), labels.ignore_regions.classes.tolist()) == ([0], [1])


def test_box_that_dominates_every_image_is_scenery_and_one_that_moves_is_not():
    boxes = torch.stack([torch.tensor([0.1, 0, 0.9, 1]).expand(20, 4), SLOT_BOXES[:20]], 1)
    bank = SimpleNamespace(boxes=boxes, objectness=torch.tensor([[0.0, -3]] * 20), is_valid=torch.ones(20, 2).bool())
    assert find_scenery(bank).tolist() == [[True, False]] * 20
    bank.objectness = -bank.objectness
    assert find_scenery(bank) is None


@pytest.mark.parametrize(("tag_sets", "expected"), [([[1, 0], [0, 1]], True), ([[1, 0], [0, 1], [1, 1]], False)])
def test_box_in_one_position_is_the_object_unless_images_have_several_tags(tag_sets, expected):
    presence = torch.tensor(tag_sets * 8)
    count, objectness = len(presence), torch.tensor([[0.0, -3, -3]] * len(presence))
    scene = torch.tensor([0.1, 0, 0.9, 1]).expand(count, 4)
    # The scene and the second candidate both predict the tags perfectly. The third is background.
    descriptors = (2.0 * presence - 1)[:, None] * torch.tensor([1.0, 1, 0])[:, None]
    bank = SimpleNamespace(
        boxes=torch.stack([scene, SLOT_BOXES[:count], SLOT_BOXES[-count:]], 1),
        objectness=objectness,
        is_valid=torch.ones(count, 3).bool(),
        descriptors=descriptors,
        presence=presence,
        is_positive=presence == 1,
        is_negative=presence == 0,
    )
    prior = objectness[..., None].expand(-1, -1, 2)

    is_scene_best = (prior + run_mil(bank, prior).evidence)[0, :, 0].argmax() == 0

    assert is_scene_best == expected


def test_tag_auc_equals_scikit_learn():
    generator = torch.Generator().manual_seed(0)
    presence, scores = torch.randint(2, (30, 1), generator=generator), torch.randint(5, (30, 1), generator=generator)
    assert compute_tag_auc(presence, scores.float()).item() == pytest.approx(roc_auc_score(presence, scores))


def test_background_subtraction_marks_what_differs_only_for_a_fixed_camera():
    torch.manual_seed(0)
    scenes = torch.randn(15, 6, 6, 32)
    assert subtract_background(F.normalize(scenes, dim=3)) == [None] * 15
    fixed = scenes[0].repeat(15, 1, 1, 1)
    fixed[3, :2] = scenes[3, :2]
    changes = subtract_background(F.normalize(fixed, dim=3))[3]
    assert (changes > 0.5).equal(torch.arange(6)[:, None].expand(6, 6) < 2)


def test_saliency_peaks_on_the_object_that_does_not_repeat():
    tokens, targets, _ = draw_tokens(torch.Generator().manual_seed(0), 1, clutter_count=60)
    x, y = SLOTS[targets[0]].tolist()
    assert compute_saliency_map(tokens).argmax() == y * GRID + x


@pytest.mark.parametrize("knows_name", [True, False])
def test_name_model_locates_a_class_that_every_image_has(tmp_path, monkeypatch, knows_name):
    scenes = Scenes([3] * 6)
    scenes.extractor = SimpleNamespace(tiles=1, cache=Cache(tmp_path / "cache"), device=torch.device("cpu"))
    for index, image in enumerate(scenes.images):
        image.path, image.digest = tmp_path / f"{index}.png", str(index)
        Image.new("L", (SIDE, SIDE), index).save(image.path)

    def detect(image, candidate_labels, threshold):
        score = 0.8 if knows_name and candidate_labels == ["a thing."] else 0.01
        boxes = scenes.get_boxes(image.getpixel((0, 0))[0]).round().tolist()
        return [{"score": score, "box": dict(zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))} for box in boxes]

    monkeypatch.setattr(name_detector, "load_detection_pipeline", lambda *_: detect)
    settings = CandidateSettings(name_model="stub", sources=("open_vocabulary",))
    model = RegionLearner(scenes, scenes, VideoSources({}, [{}]), settings).fit([ReviewStatus()] * 6)

    assert model.diagnostics[0].source_weights["open_vocabulary"] == knows_name
    [detections] = predict_regions(scenes, [0], scenes, model.classifier, 0.45)
    # Without the name, the six pieces of clutter are as likely as the three targets.
    assert (detections.scores > 0.5).sum() == (3 if knows_name else 9)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        (["", "", "", ""], [[0, 3], [1], [2]]),
        (["a", "b", "a", ""], [[0, 2], [1], [3]]),
        (["a", "a", "b", "b"], [[0, 1], [2, 3]]),
        (["a", "a"], [[0], [1]]),
    ],
)
def test_rating_keeps_a_group_in_one_fold(groups, expected):
    assert split_folds(dict(enumerate(groups))) == expected
