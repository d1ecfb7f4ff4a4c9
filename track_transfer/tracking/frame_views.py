"""An analyzed video frame as an image view, whose tokens come from the video's cached segments."""

from functools import partial

import numpy as np
from torch import Tensor

from track_transfer.datasets.frame_reader import open_frame_reader
from track_transfer.datasets.images import resize_image
from track_transfer.features.views import ImageView
from track_transfer.tracking.analysis import AnalyzedVideo


def make_frame_view(video: AnalyzedVideo, frame_number: int) -> ImageView:
    size = video.extractor.get_input_size(video.size)
    segments = map(video.load_segment, range(len(video.shots)))
    index = next(index for index, segment in enumerate(segments) if frame_number in segment.frames)

    def read_pixels() -> np.ndarray:
        return resize_image(open_frame_reader(video.video)(frame_number), size)

    return ImageView(size, read_pixels, partial(_load_frame_tokens, video, index, frame_number))


def _load_frame_tokens(video: AnalyzedVideo, segment_index: int, frame_number: int) -> Tensor:
    segment = video.load_segment(segment_index)
    return segment.features.tokens[segment.frames == frame_number][0]
