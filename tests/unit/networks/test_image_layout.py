"""Detection of image axes from an observation's shape."""

import pytest

from plywise.networks.image_encoder import infer_image_axes


@pytest.mark.parametrize(
    ("shape", "layout", "axes"),
    [
        ((3, 64, 64), "auto", (1, 2, 0)),
        ((64, 48, 3), "auto", (0, 1, 2)),
        ((4, 84, 84, 3), "auto", (1, 2, 0, 3)),
        ((84, 84), "auto", (0, 1)),
        ((30, 10), "auto", None),
        ((3, 3, 2), "auto", None),
        ((8, 8, 12), "channels_last", (0, 1, 2)),
        ((64, 64, 3), "flat", None),
        ((9, 9, 17), "auto", (0, 1, 2)),
        ((17, 9, 9), "auto", (1, 2, 0)),
        ((6, 7, 2), "auto", None),
    ],
)
def test_image_axes_are_inferred_from_shape_and_layout(shape, layout, axes):
    assert infer_image_axes(shape, layout) == axes


def test_board_may_be_smaller_and_have_more_channels_than_an_image():
    shapes = [(6, 7, 2), (8, 8, 119), (10, 9, 14), (2, 6, 7), (5, 5), (3, 3, 2)]
    actual = [infer_image_axes(shape, "auto", is_board=True) for shape in shapes]
    assert actual == [(0, 1, 2), (0, 1, 2), (0, 1, 2), (1, 2, 0), (0, 1), None]
