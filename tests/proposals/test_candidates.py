import numpy as np
import pytest
import torch
import transformers

from track_transfer.errors import TrackTransferError
from track_transfer.proposals.box_model import BoxModel
from track_transfer.proposals.candidates import Candidates
from track_transfer.proposals.image_windows import ImageWindows
from track_transfer.proposals.model_candidates import ModelCandidateGenerator
from track_transfer.proposals.region_candidates import find_stable_regions
from track_transfer.structures.boxes import pairwise_iou

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("model_type", ["owlvit", "owlv2"])
def test_box_model_matches_transformers_and_survives_saving(model_type):
    vision = TOWER | {"image_size": 64, "patch_size": 16}
    config = transformers.AutoConfig.for_model(model_type, text_config=TOWER, vision_config=vision, projection_dim=16)
    torch.manual_seed(0)
    network = transformers.AutoModelForZeroShotObjectDetection.from_config(config)
    model, images = BoxModel(network), 255 * torch.rand(1, 3, 64, 64)
    expected = network(input_ids=torch.tensor([[5, 9, 7]]), pixel_values=(images - model.mean) / model.std)
    model._detach_text_layers()
    for candidate_model in model, BoxModel.restore(model.architecture, model.get_weights()):
        [actual] = candidate_model(images)
        centers, sizes = expected.pred_boxes[0].split(2, 1)
        torch.testing.assert_close(actual.boxes, torch.cat([centers - sizes / 2, centers + sizes / 2], 1).clamp(0, 1))
        torch.testing.assert_close(
            actual.compute_text_logits(expected.text_embeds[0]), expected.logits[0], atol=1e-3, rtol=1e-3
        )


def test_unavailable_model_error_names_it_and_the_weak_recipe(tmp_path):
    with pytest.raises(TrackTransferError, match=f"{tmp_path}.*--config weak"):
        BoxModel.from_pretrained(str(tmp_path))


def test_model_of_another_family_is_refused(tmp_path):
    transformers.AutoConfig.for_model("bert").save_pretrained(tmp_path)
    with pytest.raises(TrackTransferError, match="is of type 'bert'"):
        BoxModel.from_pretrained(str(tmp_path))


def test_small_image_is_not_tiled():
    assert ImageWindows((640, 512), 4).boxes.tolist() == [[0, 0, 1, 1]]


def test_tiles_report_an_object_in_image_coordinates_and_drop_cut_off_boxes():
    def find_bright_box(crops):
        results = []
        for crop in crops:
            ys, xs = np.nonzero(crop[..., 0])
            corners = [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]] if len(xs) else []
            boxes = torch.tensor(corners).reshape(-1, 4) / torch.tensor(crop.shape[1::-1] * 2)
            results.append(Candidates(boxes, boxes[:, 0], boxes[:, :0], boxes[:, :2]))
        return results

    image = np.zeros((1000, 2000, 3), np.uint8)
    image[100:160, 1040:1120] = 255  # Across the left tile's edge, at 1081.
    [actual] = ModelCandidateGenerator(find_bright_box, 2).generate([image], ())
    expected = torch.tensor([[1040.0, 100, 1120, 160]] * 2)
    torch.testing.assert_close(actual.boxes * torch.tensor([2000, 1000] * 2), expected, atol=1, rtol=0)


def test_stable_regions_cover_small_spots():
    image, corners = np.full((120, 160, 3), 60, np.uint8), [[20, 30, 40, 46], [100, 70, 124, 100]]
    for x1, y1, x2, y2 in corners:
        image[y1:y2, x1:x2] = 220
    overlaps = pairwise_iou(torch.tensor(corners) / torch.tensor([160, 120] * 2), find_stable_regions(image))
    assert overlaps.amax(1).min() > 0.7
