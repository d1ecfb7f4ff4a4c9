import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from track_transfer.features.tiling import TileGrid, compute_tile_spans


@given(st.integers(1, 300), st.integers(2, 48))
def test_every_cell_belongs_to_one_tile_that_covers_it(cell_count, window):
    spans = compute_tile_spans(cell_count, window)
    actual = [cell for span in spans for cell in range(cell_count)[span.start : span.stop][span.core]]
    assert actual == list(range(cell_count))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(4, 16), st.integers(1, 3))
def test_joined_tile_maps_equal_the_map_of_the_whole_image(row_count, column_count, window, stride):
    image = np.random.default_rng(0).random((row_count * stride, column_count * stride, 3))
    grid = TileGrid(image.shape[1::-1], window * stride, stride)
    maps = torch.from_numpy(np.stack(grid.split_image(image)))[:, ::stride, ::stride]
    assert max(maps.shape[1:3]) <= window
    assert np.array_equal(grid.join_maps(maps).numpy(), image[::stride, ::stride])
