"""Every setting, by section, with its default. docs/settings.md is made from this file."""

from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Pixels = Annotated[int, Field(ge=64, le=4096)]
SourceName = Literal["mil", "open_vocabulary", "tracks", "votes", "background_subtraction", "saliency"]


class SettingsSection(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class DataSettings(SettingsSection):
    classes: tuple[str, ...] = ()
    """Keep only these classes, or a named subset; empty keeps all."""
    negatives: PositiveInt | None = 400
    """Negatives that make the boxes: this many, or the largest class's size. Null takes all, as training does."""


class FeatureSettings(SettingsSection):
    backbone: str = "vit_small_patch14_reg4_dinov2.lvd142m"
    """A timm ViT, ResNet or VGG, or `alexnet` from torchvision."""
    weights: str = "pretrained"
    """`pretrained`, `random`, or the path of a weights file."""
    long_side: Pixels = 448
    """Images and frames are resized to this."""
    tiles: Annotated[int, Field(ge=1, le=8)] | None = None
    """Images are seen at this many times that size, in tiles. Null chooses from the objects' size."""
    precision: Literal["auto", "float32"] = "auto"
    """`auto` takes bfloat16 where the hardware is fast at it. Other x86 CPUs run the transformers in int8."""
    conv_stride: Literal[8, 16] = 16
    """Pixels a cell of a CNN's map. For 8, its last downsampling gives way to dilation."""
    regions: Literal["pooled", "warped"] = "pooled"
    """A region's pool5 comes from RoI pooling on its image's map, or from a pass over its warped crop."""
    warp_side: Pixels = 224
    """Size of a warped crop."""


class ProposalSettings(SettingsSection):
    method: Literal["grouping", "selective_search", "selectivesearch_package"] = "grouping"
    """A tree of similar tokens, OpenCV's fast selective search, or that of the extra `selectivesearch`."""
    long_side: Pixels = 500
    """Selective search works on the image at this size; smaller gives fewer proposals, sooner."""
    count: PositiveInt = 120
    """Most proposals an image."""


class MiningSettings(SettingsSection):
    dimensions: PositiveInt | None = 64
    """Tokens are reduced to this by PCA for mining and matching; null keeps them whole."""
    grid: PositiveInt = 2
    """A region's descriptor is its tokens pooled to grid x grid."""
    descriptor: Literal["tokens", "pool5"] = "tokens"
    """The means of the reduced tokens, or the maxima of the backbone's raw map, taken as `features.regions` says."""
    pool5_dimensions: PositiveInt = 512
    """pool5 descriptors are reduced to this by PCA, so that all of them fit in memory."""
    proposals: PositiveInt | None = None
    """Only the first this many of an image's proposals are mined; selective search lists its largest first."""
    witnesses: Annotated[int, Field(ge=100)] | None = 2500
    """Most images that a region is compared with. A class is mined in groups of a fifth as many; null takes all."""
    neighbours: UnitInterval = 0.5
    """The cluster size k, as a share of the positive images that are mined together."""
    max_seeds: PositiveInt | None = 3000
    """Regions of a group that seed a cluster, drawn at random; null takes all."""
    duplicate_iou: UnitInterval = 0.7
    """Members that overlap by more than this are the same region."""
    duplicate_share: UnitInterval = 0.7
    """A cluster goes when more than this share of its members is in one better cluster."""
    clusters: NonNegativeInt = 500
    """C, the clusters kept for each group; 0 skips mining, which training from tags does not need."""
    regions_per_image: PositiveInt | None = 10
    """Most mined regions for one image and class; null keeps all."""


class TrackingSettings(SettingsSection):
    method: Literal["masks", "proposals"] = "masks"
    """Tracks link the blobs of a token model, or grow from groups of proposals as in Track and Segment."""
    frame_stride: PositiveInt = 8
    """Every this many frames is analysed; boxes are interpolated between."""
    flow: Literal["dis", "raft"] = "dis"
    """OpenCV's DIS, or torchvision's small RAFT."""
    tracks: Annotated[int, Field(ge=1, le=9)] = 9
    """Most candidate tracks a shot."""
    choose_by_regions: bool = True
    """Let the mined regions choose among a frame's tracks; otherwise the first is taken."""
    min_agreement: UnitInterval = 0.15
    """A video is rejected when its track agrees less than this with the tagged images."""
    min_contrast: UnitInterval = 0.33
    """So is one whose track a model from the images alone scores less than this above its background, with masks."""


class MatchingSettings(SettingsSection):
    template_cells: PositiveInt = 14
    """About how many cells a template has."""
    template_side: PositiveInt = 6
    """Most cells along a template's side."""
    levels: PositiveInt = 6
    """Scales searched, each smaller than the last by the root of two."""
    pyramid_side: Pixels | None = None
    """Long side of an image pyramid's first level; null resamples one feature map, which suits ViTs."""
    earlier_stage: bool = False
    """A ResNet's image pyramid is of its last stage but one, whose cells see about as far as AlexNet's conv5."""
    frames_per_clip: PositiveInt | None = 10
    """Analysed frames of a video that are searched; null takes all."""
    matches: PositiveInt = 20
    """n: each region takes its best window in this many frames."""
    search: Literal["auto", "exact", "codes", "faiss"] = "auto"
    """Score every window, or those that a scan or a FAISS index of short codes picks; `auto` takes the fastest."""


class VotingSettings(SettingsSection):
    bandwidth: PositiveFloat = 0.25
    """Of the mean-shift kernel, in the unit below."""
    bandwidth_unit: Literal["box", "squared_pixels"] = "box"
    """`box` is the typical size of an image's votes, so each image gets its own bandwidth."""
    candidates: tuple[PositiveFloat, ...] = ()
    """If any, each class takes the one of these bandwidths whose R-CNN best finds its tracks in the videos."""
    validation_frames: PositiveInt = 8
    """Frames of a video on which the candidates are compared."""
    min_votes: Annotated[float, Field(ge=0)] = 0
    """Modes with fewer votes are dropped."""
    modes: PositiveInt | None = None
    """Most modes for one image and class; null keeps each one of at least a tenth of the strongest."""


class CandidateSettings(SettingsSection):
    enabled: bool = True
    """Rank candidate boxes and fit a region classifier. With this and masks off, the votes' modes are the boxes."""
    model: str | None = "google/owlvit-base-patch32"
    """An OWL-ViT or OWLv2 model, by name or directory. Null takes token groups and color regions, with no model."""
    name_model: str | None = None
    """A zero-shot detector of `transformers` that scores the class names, in one pass per name. Null uses `model`."""
    sources: tuple[SourceName, ...] = get_args(SourceName)
    """The label sources that may rank the candidates."""


class MaskSettings(SettingsSection):
    enabled: bool = False
    """Also transfer the tracks' masks. A class takes these boxes unless the candidates predict its tags better."""
    threshold: UnitInterval = 0.52
    """Where a mask ends, from the background's score (0) to the peak's (1)."""
    refits: NonNegativeInt = 3
    """Times that a class's token model is fitted again on its own masks in the images."""
    companions: bool = True
    """In the refits, teach as background what the images without the class show on its own, such as a rider."""
    snap: bool = True
    """Pull masks to colour edges."""
    zoom: bool = True
    """Take a second look at small objects in an enlarged crop."""
    part: PositiveFloat | None = 0.9
    """A mask is cut in two where its tokens jump by this much; lower parts more neighbours, and null none."""


class DetectorSettings(SettingsSection):
    labels: Literal["transferred", "tags"] = "transferred"
    """What the first round learns from: the transfer stage's boxes, or, as a baseline, MIST on the tags alone."""
    rounds: PositiveInt = 2
    """Each round trains, and then labels the images afresh under their tags."""
    width: PositiveInt | None = 64
    """Channels of the neck; null puts the heads straight on the backbone."""
    dense: bool = True
    """Off, there is no dense head, and MIST's heads detect on proposals; from tags, each round starts afresh."""
    region_features: Literal["pooled", "contrast"] = "pooled"
    """Without a dense head: a proposal is described by a grid inside it, or by its contrast with its surround."""
    fine_tune: bool = False
    """Train the backbone too, which needs a GPU. An R-CNN on `contrast` features trains two new layers instead."""
    frozen_below_stride: PositiveInt = 1
    """Fine-tuning spares a CNN's layers of a smaller stride: 4 freezes VGG's first two blocks."""
    scales: tuple[Pixels, ...] = ()
    """Short sides that a fine-tuned MIST trains at and averages over, with mirror images; empty keeps one size."""
    ignore_below: UnitInterval = 0.35
    """A label scoring less than this share of its class's good labels is ignored, not taught as either thing."""
    enlarge: Annotated[float, Field(ge=0.5, le=2)] = 1.25
    """A dense head sees new images this much larger, which finds more small objects. A change needs no retraining."""
    nms: UnitInterval = 0.45
    """Of two boxes of a class that overlap by more than this, the lower goes."""
    merge: bool = True
    """A detection's box is the weighted mean of those that agree with it; off is plain suppression."""


class CrowdSettings(SettingsSection):
    composites: NonNegativeInt = 600
    """Images made by pasting, mosaics and scale jitter; 0 trains on the images alone."""
    paste: bool = True
    """Paste confident objects next to others of their class."""
    mosaics: UnitInterval = 0.25
    """Share of the composites that show four images."""


class MistSettings(SettingsSection):
    enabled: bool = True
    """MIST's heads re-score and regress the boxes."""
    weight: PositiveFloat = 0.5
    """Of MIST's losses, beside the dense head's."""
    tag_weight: PositiveFloat = 1.0
    """Of the image-level loss, beside the refinement heads'."""
    relative_scores: bool = False
    """Weight a seed by its score relative to the best of its image and class, which speeds up training from tags."""
    proposals: PositiveInt = 48
    """Regions an image in training."""
    pool: PositiveInt = 5
    """A region is pooled to pool x pool cells."""
    channels: PositiveInt | None = 48
    """Features are reduced to this many before pooling; null keeps all."""
    hidden: PositiveInt = 256
    """Width of the two layers after pooling."""
    drop_block: bool = True
    """Concrete DropBlock on the pooled features."""
    dropout: UnitInterval = 0
    """After each of the two layers."""
    pretrained: bool = False
    """The two layers are VGG's or AlexNet's fc6 and fc7 on its raw conv5, and `pool` and `hidden` are theirs."""


class RcnnSettings(SettingsSection):
    enabled: bool = False
    """The detector is R-CNN: a linear SVM for each class on the features of proposals."""
    pool: PositiveInt = 2
    """A backbone without fc6 and fc7 gives the SVMs its pool5, of pool x pool cells."""
    cost: PositiveFloat = 0.001
    """The SVMs' C."""
    latent_update: bool = True
    """The first SVMs move the boxes and supply missing ones, and are then trained again."""
    regression: bool = True
    """Ridge regression on pool5 adjusts the detections."""
    positives: PositiveInt = 32
    """Regions on an object in a batch of fine-tuning, which `detector.fine_tune` turns on."""
    negatives: PositiveInt = 96
    """Background regions in that batch. All come from `training.batch_size` images."""


class MotionSettings(SettingsSection):
    source: Literal["none", "real", "hallucinated", "both"] = "both"
    """Flow for the Siamese loss: real on video frames, hallucinated on images."""
    camera: Literal["none", "corners", "homography"] = "homography"
    """How camera motion is removed from the flow of the Siamese loss and motion selection. Tracking ignores this."""
    contrast: Literal["image", "region"] = "region"
    """The Siamese loss matches whole images, as published, or the regions of a grid."""
    weight: Annotated[float, Field(ge=0)] = 0.1
    """Of the Siamese loss; with 0, motion only selects."""
    select: Literal["none", "pairs", "images"] = "pairs"
    """From the second round, keep only the motion pairs, or also only the training images, whose object moves."""
    add_frames: bool = True
    """Video frames join the training set, with their tracks or, if selected, the first round's boxes."""
    min_motion: UnitInterval = 0.2
    """m in the selection rule."""
    min_ratio: PositiveFloat = 1.5
    """d in the selection rule."""
    frames_per_clip: PositiveInt = 6
    """Frames of a video that get real flow."""
    max_photos: PositiveInt | None = 600
    """Tagged images that get a motion image; null takes all."""
    long_side: Pixels = 224
    """Size of both images of a pair."""
    hallucinator_steps: PositiveInt = 300
    """Training steps of the model that predicts flow from a still image."""


class TrainingSettings(SettingsSection):
    steps: PositiveInt = 600
    """Optimiser steps a round."""
    max_epochs: PositiveInt = 6
    """A round draws at most this many examples per image, so a small set gets fewer steps and smaller batches."""
    batch_size: PositiveInt = 16
    """Images a pass."""
    accumulation: PositiveInt = 1
    """Passes a step."""
    optimiser: Literal["muon", "adamw", "sgd"] = "muon"
    """Muon (hidden layers; AdamW has the rest) and AdamW decay along a cosine. SGD falls tenfold at each milestone."""
    milestones: tuple[UnitInterval, ...] = (2 / 3, 8 / 9)
    """Of SGD, as shares of the steps."""
    learning_rate: PositiveFloat = 3e-3
    """The peak rate."""
    backbone_rate: PositiveFloat = 0.01
    """The backbone's share of that rate, when it is fine-tuned."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.05
    """On weights, but not on biases or norms."""
    warm_up: UnitInterval = 0.05
    """Share of the steps over which the rate rises."""
    clip_norm: PositiveFloat = 5.0
    """Largest norm of the gradient."""
