import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from sklearn.linear_model import Ridge

from track_transfer import TrackTransferError
from track_transfer.features.backbone import Backbone
from track_transfer.features.pyramid import build_image_pyramid, build_resampled_pyramid, pool_boxes
from track_transfer.features.ridge_classifier import OBJECT_FRACTION, RidgeStatistics, compute_moments
from track_transfer.features.score_maps import find_components, upsample_edge_aware, upsample_scores

IMAGE = np.random.default_rng(0).integers(0, 256, (168, 224, 3), np.uint8)


def test_tokens_match_timm_forward_pass(extractor, quick):
    model = timm.create_model(quick.features.backbone, pretrained=True, dynamic_img_size=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    with torch.no_grad():
        inputs = ((torch.from_numpy(IMAGE) / 255 - mean) / std).permute(2, 0, 1)[None]
        [expected] = model.forward_intermediates(inputs, 1, norm=True, intermediates_only=True)
    [actual] = extractor.extract_features([IMAGE])
    assert F.cosine_similarity(actual.tokens.float(), expected[0].permute(1, 2, 0), dim=-1).min() > 0.98


@pytest.mark.parametrize(("name", "channels"), [("alexnet", 256), ("resnet18", 512), ("vit_tiny_patch16_224", 192)])
def test_feature_map_size_matches_stride_for_each_backbone_family(name, channels):
    assert Backbone(name, "random")(torch.zeros(1, 3, 96, 160)).shape == (1, channels, 6, 10)


def test_weights_load_from_local_file(tmp_path):
    source = timm.create_model("resnet18")
    save_file(source.state_dict(), tmp_path / "weights.safetensors")
    backbone = Backbone("resnet18", str(tmp_path / "weights.safetensors"))
    assert torch.equal(backbone.network.conv1.weight, source.conv1.weight)
    assert backbone.hash_weights() != Backbone("resnet18", "random").hash_weights()
    with pytest.raises(TrackTransferError, match="holds weights of this model"):
        Backbone("vit_tiny_patch16_224", str(tmp_path / "weights.safetensors"))


def test_both_pyramids_halve_every_two_levels(extractor):
    for pyramid in build_image_pyramid(extractor, IMAGE, 224, 3), build_resampled_pyramid(torch.rand(12, 16, 4), 3):
        assert [tuple(level.shape[:2]) for level in pyramid] == [(12, 16), (8, 11), (6, 8)]


def test_box_is_pooled_from_pyramid_level_with_target_cell_count():
    fine, coarse = torch.rand(8, 8, 3), torch.rand(4, 4, 3)
    pooled = pool_boxes([fine, coarse], torch.tensor([[0.25, 0.5, 0.5, 0.75], [0.5, 0, 1, 0.5]]), (2, 2))
    torch.testing.assert_close(pooled, F.normalize(torch.stack([fine[4:6, 2:4], coarse[:2, 2:]]).flatten(1)))


def test_ridge_classifier_matches_weighted_ridge_regression():
    torch.manual_seed(0)
    objects, background = torch.randn(30, 6) + 1, torch.randn(80, 6)
    weights = [OBJECT_FRACTION / 30] * 30 + [(1 - OBJECT_FRACTION) / 80] * 80
    expected = Ridge(0.1).fit(torch.cat([objects, background]), [1] * 30 + [0] * 80, weights)
    model = RidgeStatistics(compute_moments(objects), compute_moments(background)).fit(0.1)
    np.testing.assert_allclose(model(background), expected.predict(background), atol=1e-4)


def test_edge_refinement_removes_mask_halo():
    colors = torch.full((48, 64, 3), 200, dtype=torch.uint8)
    colors[18:30, 22:42] = torch.tensor([200, 20, 20])
    scores = torch.zeros(12, 16)
    scores[3:9, 4:12], scores[4:8, 5:11] = 0.55, 1
    truth = torch.tensor([22, 18, 42, 30])
    bilinear, edge_aware = (
        find_components(fine, 0.62).boxes[0] * torch.tensor([64, 48] * 2)
        for fine in (upsample_scores(scores, colors), upsample_edge_aware(scores, colors))
    )
    assert (edge_aware - truth).abs().sum() < (bilinear - truth).abs().sum() / 2


def test_connected_components_are_sorted_by_descending_mass():
    scores = torch.zeros(4, 10)
    scores[0, :2], scores[2:, 5:] = 1, 0.8
    components = find_components(scores, 0.5)
    torch.testing.assert_close(components.boxes, torch.tensor([[0.5, 0.5, 1, 1], [0, 0, 0.2, 0.25]]))
    torch.testing.assert_close(components.compute_means(scores), torch.tensor([0.8, 1]))
    assert find_components(scores, 2).boxes.shape == (0, 4)


def test_extraction_batch_is_halved_on_out_of_memory(extractor, monkeypatch):
    image_arrays = list(np.random.default_rng(0).integers(0, 255, (5, 28, 42, 3), np.uint8))
    expected, tokens = extractor.extract_features(image_arrays, 42), extractor.backbone.compute_tokens

    def compute_with_memory_limit(images):
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return tokens(images)

    monkeypatch.setattr(extractor.backbone, "compute_tokens", compute_with_memory_limit)
    monkeypatch.setattr(extractor, "batch_size", 32)
    for actual, reference in zip(extractor.extract_features(image_arrays, 42), expected, strict=True):
        torch.testing.assert_close(actual.tokens, reference.tokens, atol=0.02, rtol=0)
    assert extractor.batch_size == 2
