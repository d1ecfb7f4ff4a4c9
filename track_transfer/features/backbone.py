"""One interface over ViT tokens and CNN conv5 maps."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from track_transfer.errors import TrackTransferError
from track_transfer.features.quantization import set_int8
from track_transfer.structures.boxes import Size
from track_transfer.utils.files import hash_file

CONV_STRIDE = 16
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Modules of timm. It is imported within the functions here, since that takes seconds and many commands need no model.
TRANSFORMER_FAMILIES = ["vision_transformer", "eva", "deit"]
SUPPORTED_FAMILIES = [*TRANSFORMER_FAMILIES, "resnet", "vgg"]


class Backbone(nn.Module):
    """Maps B x 3 x H x W RGB in 0..255 to B x `channels` x H/`stride` x W/`stride`."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, weights: str = "pretrained", conv_stride: int = CONV_STRIDE, stage: int = -1) -> None:
        """`weights` is `pretrained`, `random` (seeded) or a file path. `stage` selects a ResNet's output stage."""
        import timm

        super().__init__()
        if (
            weights != "random"
            and timm.is_model(name)
            and not timm.models.is_model_in_modules(name, SUPPORTED_FAMILIES)
        ):
            Backbone(name, "random", conv_stride, stage)  # Rejects an unsupported architecture before any download.
        self.name = name
        # If False, tokens are not L2-normalized, as the pretrained fully connected layers expect.
        self.unit_length = True
        with _weight_loading_context(name, weights) as file:
            self.network: Any = _build_network(name, weights, file, conv_stride, stage)
        self.is_transformer = hasattr(self.network, "patch_embed")
        self.stride: int = self.network.patch_embed.patch_size[0] if self.is_transformer else conv_stride
        statistics = getattr(self.network, "pretrained_cfg", {})
        for key, default in ("mean", IMAGENET_MEAN), ("std", IMAGENET_STD):
            self.register_buffer(key, 255 * torch.tensor(statistics.get(key, default))[:, None, None], persistent=False)
        self.eval().requires_grad_(False)
        self.channels = self._probe_channel_count()

    def _probe_channel_count(self) -> int:
        """Also checks that an input of any size gives one cell for each `stride` pixels."""
        try:
            shape = self(torch.zeros(1, 3, 4 * self.stride, 6 * self.stride)).shape
        except (AssertionError, AttributeError, RuntimeError, ValueError) as error:
            raise _make_unsupported_error(self.name, error) from error
        if shape[2:] != (4, 6):
            raise _make_unsupported_error(self.name, f"its feature map does not have a stride of {self.stride}")
        return int(shape[1])

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = images.shape[-2] // self.stride, images.shape[-1] // self.stride
        inputs = ((images - self.mean) / self.std).to(next(self.network.parameters()).dtype)
        if self.is_transformer:
            tokens = self.network.forward_features(inputs)[:, self.network.num_prefix_tokens :]
            return tokens.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)
        maps = self.network(inputs.contiguous(memory_format=torch.channels_last))
        return maps[-1] if isinstance(maps, list) else maps

    def compute_tokens(self, images: Tensor) -> Tensor:
        """B x 3 x H x W -> float32 B x h x w x C."""
        tokens = self(images).permute(0, 2, 3, 1).float()
        return F.normalize(tokens, dim=-1) if self.unit_length else tokens

    def make_trainable_copy(self, frozen_below_stride: int) -> Self:
        """A trainable float32 copy. Convolutional layers with an output stride below the argument stay frozen."""
        trainable, side = copy.deepcopy(self).float().requires_grad_(True), 4 * self.stride
        set_int8(trainable, False)

        def freeze_if_below_stride(layer: nn.Module, _: object, output: Tensor) -> None:
            if output.ndim == 4 and side / output.shape[-1] < frozen_below_stride:
                layer.requires_grad_(False)

        layers = [layer for layer in trainable.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
        hooks = [layer.register_forward_hook(freeze_if_below_stride) for layer in layers]
        with torch.no_grad():
            trainable(self.mean.new_zeros(1, 3, side, side))
        for hook in hooks:
            hook.remove()
        return trainable

    def move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        """With int8, the linear layers of a transformer on a CPU are quantized, and all else is float32."""
        uses_int8 = dtype == torch.int8 and device.type == "cpu"
        dtype = dtype if dtype.is_floating_point else torch.float32
        set_int8(self.network, False)
        self.to(device)
        self.network.to(dtype)
        set_int8(self.network, uses_int8)
        for module in self.network.modules():
            if hasattr(module, "fused_attn"):
                # On a CPU the fused kernel misses the bfloat16 instructions that plain products use.
                module.fused_attn = device.type != "cpu" or dtype == torch.float32

    def get_input_size(self, size: Size, long_side: int) -> Size:
        """`size` scaled to `long_side`, with each side rounded to a multiple of the stride."""
        width, height = (max(2, round(side * long_side / max(size) / self.stride)) * self.stride for side in size)
        return width, height

    def make_batch(self, images: Sequence[np.ndarray]) -> Tensor:
        """Equally sized uint8 H x W x 3 arrays as this module's input."""
        return torch.from_numpy(np.stack(images)).to(self.mean.device).permute(0, 3, 1, 2).float()

    def hash_weights(self) -> str:
        return hash_weights(self)


def hash_weights(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for value in module.state_dict().values():
        digest.update(value.float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:32]


def get_weights_key(weights: str) -> str:
    """Identifies the setting `features.weights` without loading a model: a file by its content, others by name."""
    file = _get_weights_file(weights)
    return hash_file(file) if file else weights


def has_fully_connected(name: str) -> bool:
    import timm

    return name == "alexnet" or timm.models.is_model_in_modules(name, ["vgg"])


def load_fully_connected(name: str, weights: str) -> tuple[nn.Linear, nn.Linear]:
    """fc6 and fc7 of AlexNet or a VGG. They take pool5, flattened from C x s x s."""
    import timm

    if not has_fully_connected(name):
        raise TrackTransferError(f"features.backbone: '{name}' has no fc6 and fc7. AlexNet and the VGGs have.")
    with _weight_loading_context(name, weights) as file:
        if name == "alexnet":
            classifier = _build_alexnet(weights, file).classifier
            return classifier[1], classifier[4]
        source = {"file": str(file), "custom_load": False} if file else None
        vgg: Any = timm.create_model(name, weights != "random", pretrained_cfg_overlay=source)
    return _convert_to_linear(vgg.pre_logits.fc1), _convert_to_linear(vgg.pre_logits.fc2)


def _get_weights_file(weights: str) -> Path | None:
    file = None if weights in ("pretrained", "random") else Path(weights)
    if file and not file.is_file():
        raise TrackTransferError(f"features.weights: {file} is not a file, nor 'pretrained' or 'random'.")
    return file


def _make_unsupported_error(name: str, cause: object) -> TrackTransferError:
    return TrackTransferError(
        f"features.backbone: '{name}' cannot serve as a backbone, which must give a feature map at a fixed stride "
        f"for any image size. Choose a plain ViT, a ResNet, a VGG or alexnet. Cause: {cause}"
    )


@contextmanager
def _weight_loading_context(name: str, weights: str) -> Iterator[Path | None]:
    """Yields the weights file, if any. Seeds random weights, and converts any failure to a TrackTransferError."""
    import timm

    file = _get_weights_file(weights)
    if name != "alexnet" and not timm.is_model(name):
        raise TrackTransferError(f"features.backbone: '{name}' is not 'alexnet' or one of timm.list_models().")
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            yield file
    except Exception as error:  # Hubs, their HTTP clients and the weight readers share no error type.
        if weights == "random":
            raise _make_unsupported_error(name, error) from error
        advice = (
            f"Check that {file} holds weights of this model."
            if file
            else "The first use downloads it, which needs a network, and `hf auth login` if the model is gated. "
            "Or fetch the weights elsewhere and pass --set features.weights=FILE."
        )
        raise TrackTransferError(f"Cannot load the backbone '{name}'. {advice}\nCause: {error}") from error


def _build_network(name: str, weights: str, file: Path | None, conv_stride: int, stage: int) -> Any:
    if name == "alexnet":
        network = _build_alexnet_conv5(_build_alexnet(weights, file))
    else:
        network = _build_timm_model(name, weights != "random", file, conv_stride, stage)
    if conv_stride != CONV_STRIDE and has_fully_connected(name):  # timm dilates its ResNets itself.
        _dilate_after_last_pool(network)
    return network


def _build_timm_model(name: str, pretrained: bool, file: Path | None, conv_stride: int, stage: int) -> nn.Module:
    import timm

    options: dict[str, Any]
    if timm.models.is_model_in_modules(name, TRANSFORMER_FAMILIES):
        options = {"dynamic_img_size": True, "num_classes": 0}
    elif timm.models.is_model_in_modules(name, ["vgg"]):
        options = {"features_only": True, "out_indices": (4,)}
    else:
        options = {"features_only": True, "out_indices": (stage,), "output_stride": conv_stride}
    if file is None:
        return timm.create_model(name, pretrained=pretrained, **options)
    with torch.random.fork_rng(devices=[]):
        untrained = _build_timm_model(name, False, None, conv_stride, stage).state_dict()
    network = timm.create_model(name, True, pretrained_cfg_overlay={"file": str(file), "custom_load": False}, **options)
    # timm silently keeps the initial weights of a layer that the file lacks.
    if missing := [key for key, value in network.named_parameters() if value.ndim > 1 and value.equal(untrained[key])]:
        raise ValueError(f"it has no '{missing[0]}'")
    return network


def _build_alexnet(weights: str, file: Path | None) -> torchvision.models.AlexNet:
    import timm

    network = torchvision.models.alexnet(weights="DEFAULT" if weights == "pretrained" else None)
    if file:
        network.load_state_dict(timm.models.load_state_dict(str(file)))
    return network


def _build_alexnet_conv5(network: torchvision.models.AlexNet) -> nn.Module:
    conv5 = network.features[:-1]
    # As in DeepPyramid: with half a kernel of padding everywhere, cell j lies on pixel 16 j.
    conv5[0].padding = (5, 5)
    conv5[2].padding = conv5[5].padding = 1
    return conv5


def _dilate_after_last_pool(network: nn.Module) -> None:
    """Halves the stride of a sequential network. Dilation keeps the receptive field of its last convolutions."""
    for name, layer in reversed(list(network.named_children())):
        if isinstance(layer, nn.Conv2d):
            layer.dilation = layer.padding = (2, 2)
        elif isinstance(layer, nn.MaxPool2d):
            setattr(network, name, nn.Identity())
            return


def _convert_to_linear(convolution: nn.Conv2d) -> nn.Linear:
    assert convolution.bias is not None
    weight = convolution.weight.detach().flatten(1)
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight), nn.Parameter(convolution.bias.detach())
    return linear
