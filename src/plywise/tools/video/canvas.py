"""Anti-aliased drawing primitives."""

import functools
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from plywise.core.types import NumpyOrJaxArray

HEIGHT, MARGIN, FONT_SIZE = 400, 16, 13
SUPERSAMPLING = 2
"""Shapes are drawn at this scale and then downsampled, because Pillow does not anti-alias them."""

Colour = tuple[int, int, int]
WHITE, PALE_GREY, LIGHT_GREY = (255, 255, 255), (243, 244, 246), (190, 196, 204)
GREY, BLACK = (104, 112, 124), (24, 28, 36)
BLUE, ORANGE, GREEN, RED = (0, 114, 178), (230, 120, 0), (0, 158, 115), (204, 48, 48)
PALETTE = (BLUE, ORANGE, GREEN, RED, (204, 121, 167), (86, 180, 233), (240, 200, 40), GREY)


@functools.cache
def load_font(size: int, font_suffix: str = "") -> ImageFont.FreeTypeFont:
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"DejaVuSans{font_suffix}.ttf")
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


@functools.lru_cache(maxsize=4096)
def _render_text_mask(text: str, size: int, font_suffix: str, max_width: float) -> Image.Image:
    """Returns the alpha mask of `text`, truncated with an ellipsis to `max_width` pixels.

    It is cached, because text layout dominates the frame time and most strings repeat.
    """
    font, text = load_font(size, font_suffix), " ".join(text[:200].splitlines())
    while len(text) > 1 and font.getlength(text) > max_width:
        text = text[:-2] + "…"
    mask = Image.new("L", (int(font.getlength(text)) + 2, 2 * size))
    ImageDraw.Draw(mask).text((1, size), text, 255, font, "lm")
    return mask


class Canvas:
    def __init__(self, width: int, height: int = HEIGHT, colour: Colour = WHITE):
        self._image = Image.new("RGB", (SUPERSAMPLING * width, SUPERSAMPLING * height), colour)
        self._image_draw = ImageDraw.Draw(self._image)
        self._text_layers: list[tuple[Colour, tuple[int, int], Image.Image]] = []

    def draw_line(self, points: ArrayLike, colour: Colour, width: float = 1) -> None:
        self._image_draw.line(
            (SUPERSAMPLING * np.ravel(points)).tolist(), colour, round(SUPERSAMPLING * width)
        )

    def draw_rectangle(self, corners: Sequence[float], colour: Colour) -> None:
        self._image_draw.rectangle([SUPERSAMPLING * x for x in corners], colour)

    def draw_circle(
        self,
        x: float,
        y: float,
        radius: float,
        colour: tuple[int, ...] | None,
        outline: Colour | None = None,
    ) -> None:
        self._image_draw.circle(
            (SUPERSAMPLING * x, SUPERSAMPLING * y),
            SUPERSAMPLING * radius,
            colour,
            outline,
            2 * SUPERSAMPLING,
        )

    def draw_text(
        self,
        x: float,
        y: float,
        text: str,
        colour: Colour = BLACK,
        *,
        size: int = FONT_SIZE,
        font_suffix: str = "",
        align: float = 0,
        max_width: float = np.inf,
    ) -> None:
        """Draws `text`, vertically centred on `y` and truncated to `max_width` pixels.

        `align` is 0 to start the text at `x`, 0.5 to centre it there, and 1 to end it there.
        """
        mask = _render_text_mask(text, size, font_suffix, max_width)
        self._text_layers.append((colour, (round(x - align * mask.width), round(y - size)), mask))

    def to_image(self) -> Image.Image:
        image = self._image.reduce(SUPERSAMPLING)
        for layer in self._text_layers:
            image.paste(*layer)
        return image


def letterbox_image(image: Image.Image, width: int, height: int = HEIGHT) -> Image.Image:
    """Scales `image` to fit `width` by `height`, and centres it on a white background.

    Upscaling by more than 1.5 uses nearest-neighbour resampling, to keep pixels sharp.
    """
    if image.size == (width, height):
        return image
    scale = min(width / image.width, height / image.height)
    size = max(1, round(scale * image.width)), max(1, round(scale * image.height))
    resampling = Image.Resampling.NEAREST if scale > 1.5 else Image.Resampling.BILINEAR
    background = Image.new("RGB", (width, height), WHITE)
    background.paste(
        image.resize(size, resampling), ((width - size[0]) // 2, (height - size[1]) // 2)
    )
    return background


def normalise_range(
    values: NumpyOrJaxArray, low: NumpyOrJaxArray | float, high: NumpyOrJaxArray | float
) -> NDArray:
    """Returns (values - low) / (high - low), or 0.5 where the range is empty."""
    return np.where(high > low, (values - low) / np.where(high > low, high - low, 1), 0.5)
