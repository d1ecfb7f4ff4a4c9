"""An open-vocabulary detector of the OWL family, used as a source of candidate boxes and of text embeddings."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert

from track_transfer.errors import TrackTransferError
from track_transfer.features.quantization import set_int8
from track_transfer.proposals.candidates import Candidates

MODEL_TYPES = ("owlvit", "owlv2")
PROMPT = "a photo of a {}"
# The model has no class-agnostic score, and responds poorly to "object" alone. Objectness is its summed response to
# these broad categories.
CATEGORIES = (
    *("object", "thing", "item", "part", "animal", "person", "bird", "fish", "insect", "plant", "fruit", "food"),
    *("vehicle", "machine", "device", "tool", "toy", "ball", "container", "box", "bottle", "furniture", "clothing"),
    *("building", "sign", "light"),
)


class BoxModel(nn.Module):
    """`architecture` is the `transformers` configuration. The weights are rounded to float16, as they are saved."""

    category_queries: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, network: Any) -> None:
        from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

        super().__init__()
        self.network = network.half().float()
        self.architecture: dict[str, Any] = json.loads(network.config.to_json_string())
        self.uses_bfloat16 = False
        self.input_side: int = network.config.vision_config.image_size
        self.register_buffer("category_queries", torch.zeros(len(CATEGORIES), network.config.text_config.hidden_size))
        for name, values in ("mean", OPENAI_CLIP_MEAN), ("std", OPENAI_CLIP_STD):
            self.register_buffer(name, 255 * torch.tensor(values)[:, None, None], persistent=False)
        self.text_encoder: tuple[Any, nn.Module, nn.Module] | None = None
        self.eval().requires_grad_(False)

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        """`name` is a model on the Hugging Face Hub, or a directory that holds one."""
        from transformers import AutoConfig, AutoModelForZeroShotObjectDetection, AutoTokenizer

        with convert_loading_errors(
            f"Cannot load the candidate model '{name}'. The first use downloads it, which needs a network. Pass a "
            "local copy with --set candidates.model=DIRECTORY, or use --config weak, which does not need it."
        ):
            model_type = AutoConfig.from_pretrained(name).model_type
            if model_type not in MODEL_TYPES:
                raise TrackTransferError(
                    f"candidates.model must be an OWL-ViT or OWLv2 model; '{name}' is of type '{model_type}'."
                )
            model = cls(AutoModelForZeroShotObjectDetection.from_pretrained(name))
            # In a tuple, so that it is neither saved nor moved with the vision model.
            model.text_encoder = AutoTokenizer.from_pretrained(name), *model._detach_text_layers()
        model.category_queries = model.embed_names(CATEGORIES).half().float()
        return model

    @classmethod
    def restore(cls, architecture: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Self:
        """From `architecture` and `get_weights()`. The result cannot embed names."""
        from transformers import AutoConfig, AutoModelForZeroShotObjectDetection
        from transformers.initialization import no_init_weights

        with no_init_weights():
            model = cls(AutoModelForZeroShotObjectDetection.from_config(AutoConfig.for_model(**architecture)))
        model._detach_text_layers()
        model.load_state_dict(weights)
        return model

    def get_weights(self) -> dict[str, Tensor]:
        return {name: value.half() for name, value in self.state_dict().items()}

    def move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is that of the transformer's products: int8, bfloat16 or float32. The heads stay in float32."""
        encoder = self._get_encoders().vision_model
        set_int8(encoder, False)
        self.to(device)
        set_int8(encoder, dtype == torch.int8)
        self.uses_bfloat16 = dtype == torch.bfloat16

    @torch.no_grad()
    def embed_names(self, names: Sequence[str]) -> Tensor:
        """Unit-length Q x E embeddings, on the CPU."""
        assert self.text_encoder is not None
        tokenizer, encoder, projection = self.text_encoder
        texts = [PROMPT.format(name.replace("_", " ")) for name in names]
        length = self.architecture["text_config"]["max_position_embeddings"]
        tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
        return F.normalize(projection(encoder(**tokens).pooler_output), dim=1)

    def forward(self, images: Tensor) -> list[Candidates]:
        """One candidate per patch of B x 3 x `input_side` x `input_side` RGB images in 0..255."""
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.uses_bfloat16):
            feature_map = self.network.image_embedder((images - self.mean) / self.std)[0].float()
        tokens, head = feature_map.flatten(1, 2), self.network.class_head
        boxes = box_convert(self.network.box_predictor(tokens, feature_map), "cxcywh", "xyxy").clamp(0, 1)
        embeddings = F.normalize(head.dense0(tokens), dim=2)
        calibration = torch.cat([head.logit_shift(tokens), F.elu(head.logit_scale(tokens)) + 1], 2)
        return [
            self._add_objectness(Candidates(boxes[index], boxes[index, :, 0], embeddings[index], calibration[index]))
            for index in range(len(images))
        ]

    def _add_objectness(self, candidates: Candidates) -> Candidates:
        logits = candidates.compute_text_logits(self.category_queries).logsumexp(1)
        return replace(candidates, objectness=F.logsigmoid(logits))

    def _get_encoders(self) -> Any:
        return getattr(self.network, self.architecture["model_type"])

    def _detach_text_layers(self) -> tuple[nn.Module, nn.Module]:
        encoders = self._get_encoders()
        layers = encoders.text_model, encoders.text_projection
        del encoders.text_model, encoders.text_projection
        return layers


@contextmanager
def convert_loading_errors(message: str) -> Iterator[None]:
    """Around the loading of a `transformers` model: any failure becomes a TrackTransferError with `message`."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        yield
    except TrackTransferError:
        raise
    except Exception as error:  # The hub, its HTTP client and the weight readers share no error type.
        raise TrackTransferError(f"{message}\nCause: {error}") from error
