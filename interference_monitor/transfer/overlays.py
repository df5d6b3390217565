"""Heat maps drawn over their observations."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

_TILE_SIDE = 168
_GAP, _TITLE_HEIGHT = 6, 22
_OPACITY = 0.75


def overlay(observation: np.ndarray, heat: np.ndarray) -> Image.Image:
    """Heat from 0 to 1 as clear, red and yellow over a grey image, enlarged by a whole factor.

    Channels may come first or last. Of a stack of frames, the newest is shown.
    """
    image = np.asarray(observation, dtype=np.float32)
    if image.shape[:2] == heat.shape and image.ndim == 3:
        image = image.transpose(2, 0, 1)
    if image.shape[-2:] != heat.shape:
        raise ValueError(f"The heat map is {heat.shape}, but the image is {observation.shape}.")
    image = image.reshape(-1, *heat.shape)
    grey = image[-3:].mean(axis=0) if len(image) % 3 == 0 else image[-1]
    grey = (grey - grey.min()) / (np.ptp(grey) or 1)
    heat = np.nan_to_num(heat).clip(0, 1)
    colour = np.stack([np.ones_like(heat), heat**2, np.zeros_like(heat)], axis=-1)
    cover = _OPACITY * heat[..., None]
    pixels = (255 * ((1 - cover) * grey[..., None] + cover * colour)).round().astype(np.uint8)
    zoom = max(1, _TILE_SIDE // max(heat.shape))
    return Image.fromarray(pixels.repeat(zoom, axis=0).repeat(zoom, axis=1))


def sheet(rows: Sequence[Mapping[str, Sequence[Image.Image]]]) -> Image.Image:
    """Rows of titled strips of equal images. An empty title takes no room."""
    strips = [(title, tiles) for row in rows for title, tiles in row.items()]
    width, height = (side + _GAP for side in strips[0][1][0].size)
    top = _TITLE_HEIGHT if any(title for title, _ in strips) else 0
    columns = max(sum(map(len, row.values())) for row in rows)
    page = Image.new("RGB", (columns * width - _GAP, len(rows) * (top + height) - _GAP), "white")
    for line, row in enumerate(rows):
        x, y = 0, line * (top + height)
        for title, tiles in row.items():
            ImageDraw.Draw(page).text((x + 2, y + 2), title, fill="black", font_size=15)
            for tile in tiles:
                page.paste(tile, (x, y + top))
                x += width
    return page
