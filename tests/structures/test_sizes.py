import pytest

from track_transfer.structures.sizes import limit_long_side, scale_to_long_side


@pytest.mark.parametrize(
    ("size", "expected_scaled", "expected_limited"),
    [((1920, 1080), (320, 180), (320, 180)), ((30, 40), (240, 320), (30, 40)), ((5000, 1), (320, 1), (320, 1))],
)
def test_long_side_is_scaled_or_limited(size, expected_scaled, expected_limited):
    assert scale_to_long_side(size, 320) == expected_scaled
    assert limit_long_side(size, 320) == expected_limited
