import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from track_transfer.detectors.targets import TrainingTarget
from track_transfer.errors import TrackTransferError
from track_transfer.features.backbone import Backbone, load_fully_connected
from track_transfer.features.extractor import FeatureExtractor
from track_transfer.features.views import ImageView
from track_transfer.papers.mist_detectors import PretrainedMistHead
from track_transfer.papers.multi_scale import apply_random_scale, average_over_scales
from track_transfer.papers.pool5 import extract_pool5, roi_max_pool, warp_regions
from track_transfer.settings import FeatureSettings, MistSettings
from track_transfer.structures.boxes import Detections
from track_transfer.utils.cache import Cache


@pytest.fixture(scope="module")
def alexnet(tmp_path_factory):
    settings = FeatureSettings(backbone="alexnet", weights="random", precision="float32")
    return FeatureExtractor(settings, torch.device("cpu"), Cache(tmp_path_factory.mktemp("cache")))


def test_alexnet_loads_torchvision_weights_including_fc6_and_fc7(monkeypatch):
    network, requested_weights = torchvision.models.alexnet(), []
    monkeypatch.setattr(torchvision.models, "alexnet", lambda weights: requested_weights.append(weights) or network)
    assert load_fully_connected("alexnet", "pretrained") == (network.classifier[1], network.classifier[4])
    assert Backbone("alexnet").network[0] is network.features[0]
    assert requested_weights == ["DEFAULT", "DEFAULT"]


def test_first_pyramid_level_has_108_cells(alexnet):
    assert alexnet.backbone(torch.zeros(1, 3, 64, 1713)).shape == (1, 256, 4, 108)


def test_vgg_fc6_and_fc7_match_timm_convolutions(monkeypatch):
    small = nn.Module()
    small.pre_logits = timm.models.vgg.ConvMlp(in_features=4, out_features=8, drop_rate=0)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: small)
    fc6, fc7 = load_fully_connected("vgg16", "random")
    pooled = torch.randn(3, 4, 7, 7, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(fc7(fc6(pooled.flatten(1)).relu()).relu(), small.pre_logits(pooled).flatten(1))


def test_resnet_has_no_fc6():
    with pytest.raises(TrackTransferError, match="no fc6"):
        load_fully_connected("resnet18", "random")


def test_mist_vgg16_has_stride_8_and_two_frozen_blocks():
    backbone = Backbone("vgg16", "random", conv_stride=8).make_trainable_copy(frozen_below_stride=4)
    convolutions = [layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)]
    assert backbone(torch.zeros(1, 3, 32, 48)).shape == (1, 512, 4, 6)
    assert [layer.dilation[0] for layer in convolutions] == [1] * 10 + [2] * 3
    assert [layer.weight.requires_grad for layer in convolutions] == [False] * 4 + [True] * 9


def test_mist_max_pools_regions_for_pretrained_layers():
    fc6, fc6_inputs = nn.Linear(3 * 2 * 2, 5), []
    fc6.register_forward_pre_hook(lambda _, inputs: fc6_inputs.append(inputs[0]))
    head = PretrainedMistHead(3, 2, MistSettings(channels=None), (fc6, nn.Linear(5, 5))).eval()
    maps = torch.randn(1, 3, 6, 8, generator=torch.Generator().manual_seed(0))
    head(maps, torch.tensor([[[2.0, 0, 8, 4]]]))
    torch.testing.assert_close(fc6_inputs[0], F.max_pool2d(maps[..., :4, 2:], (2, 3)).flatten(1))


def test_subcell_box_at_border_pools_border_cell():
    features = torch.arange(12.0).reshape(1, 3, 4)
    assert roi_max_pool(features, torch.tensor([[0.95, 0.95, 1, 1]]), 2).unique().tolist() == [11]


def test_warped_crop_has_16_pixels_of_context():
    image = torch.zeros(3, 400, 400)
    image[:, 100:295, 5:395] = 1
    crop = warp_regions(image, torch.tensor([[5, 100, 395, 295]]) / 400, 227)[0, 0]
    torch.testing.assert_close(crop, F.pad(torch.ones(195, 195), (16, 16, 16, 16)), atol=1e-3, rtol=0)


def test_warped_pool5_does_not_depend_on_how_crops_are_batched(alexnet, monkeypatch):
    images = list(np.random.default_rng(0).integers(0, 256, (2, 64, 96, 3), np.uint8))
    boxes = [torch.tensor([[0, 0, 1, 1], [0.1, 0.2, 0.6, 0.9], [0.5, 0.5, 1, 1]]), torch.tensor([[0.2, 0, 0.4, 1]])]
    settings = FeatureSettings(regions="warped", long_side=96)
    single_batch = extract_pool5(alexnet.backbone, images, boxes, 6, settings)
    monkeypatch.setattr("track_transfer.papers.pool5.CROP_BATCH", 2)
    assert single_batch.shape == (4, 256, 6, 6)
    torch.testing.assert_close(extract_pool5(alexnet.backbone, images, boxes, 6, settings), single_batch)


def test_boxes_are_transformed_with_rescaled_and_flipped_image(alexnet):
    image = np.zeros((64, 128, 3), np.uint8)
    image[:32, :32] = 255
    box = torch.tensor([[0, 0, 0.25, 0.5]])
    target = TrainingTarget(torch.ones(1), Detections.from_class(0, box, torch.ones(1)), proposals=box)
    torch.manual_seed(0)
    variants = set()
    for _ in range(20):
        view, transformed = apply_random_scale(ImageView((128, 64), lambda: image, None), target, alexnet, (96, 128))
        ys, xs = (view.pixels()[..., 0] > 127).nonzero()
        white_box = torch.tensor([[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]]) / torch.tensor(view.size * 2)
        assert white_box.equal(transformed.labels.boxes) and white_box.equal(transformed.proposals)
        variants.add((view.size, float(white_box[0, 0])))
    assert variants == {(size, left) for size in ((192, 96), (256, 128)) for left in (0, 0.75)}


def test_detection_averages_over_scales_and_unflips_boxes(alexnet):
    def score_proposals(tokens, proposals):
        return torch.full((1, 1), float(len(tokens))), proposals[:, None]

    box = torch.tensor([[0, 0, 0.25, 0.5]])
    scores, boxes = average_over_scales(score_proposals, np.zeros((64, 128, 3), np.uint8), box, alexnet, (64, 128))
    assert scores.item() == (4 + 8) / 2 and boxes[0].equal(box)
