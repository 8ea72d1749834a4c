"""Draws the images of a batch, with their labels, masks and boxes."""

import math
import os
import textwrap
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_dsops import storage
from keras_dsops.features.boxes import Boxes, from_format
from keras_dsops.features.image import Image
from keras_dsops.features.mask import Mask
from keras_dsops.messages import printable, warn
from keras_dsops.showing.parts import Part

_COLUMNS = 6
_FRAMES_SHOWN = 3
_LEAST_SIDE = 8
_TITLE_WIDTH = 22


def images_in(parts: Sequence[Part]) -> list[np.ndarray]:
    """Each of `[rows, height, width, channels]`. A clip gives a few frames. One that has masks or boxes is first."""
    found, leaders = [], {getattr(part.spec, "like", None) for part in parts}
    for part in sorted(parts, key=lambda part: part.feature not in leaders - {None}):
        values, is_image = part.values, isinstance(part.spec, Image)
        if isinstance(part.spec, Boxes | Mask) or values.dtype.kind not in "iuf" or (part.role and not is_image):
            continue
        if values.ndim == 3 and (is_image or values.dtype == np.uint8):
            values = values[..., None]
        is_large = values.ndim > 3 and min(values.shape[-3:-1]) >= _LEAST_SIDE
        if values.ndim in (4, 5) and values.shape[-1] in (1, 3, 4) and values.size and (is_image or is_large):
            clip = values if values.ndim == 5 else values[:, None]
            found += [clip[:, n] for n in np.unique(np.linspace(0, clip.shape[1] - 1, _FRAMES_SHOWN).astype(int))]
    return found


def draw(parts: Sequence[Part], rows: int, path: storage.Path | None) -> None:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Drawing images needs matplotlib. Install keras_dsops with the `show` extra.") from error
    images = [_as_rgb(each[:rows]) for each in images_in(parts)]
    size, colours = images[0].shape[1:3], pyplot.get_cmap("tab10").colors
    panels = [_resized(each, size) for each in images]
    panels += [
        _with_mask(panels[0], part, colours) for part in parts if isinstance(part.spec, Mask) and part.values.ndim > 2
    ]
    tiles = np.stack(panels, 1).reshape(-1, *size, 3)
    columns = min(max(_COLUMNS // len(panels), 1) * len(panels), len(tiles))
    blanks = np.full((-len(tiles) % columns, *size, 3), 255, np.uint8)
    grid = {"rows": math.ceil(len(tiles) / columns), "cols": columns, "data_format": "channels_last"}
    keras.visualization.plot_image_gallery(np.concatenate([tiles, blanks]), scale=1.8, show=False, **grid)
    figure = pyplot.gcf()
    figure.set_frameon(True)
    labels = [part for part in parts if part.role == 1 and not isinstance(part.spec, Boxes | Mask | Image)]
    for row, axes in enumerate(figure.axes[: len(tiles) : len(panels)]):
        title = textwrap.fill(printable("; ".join(part.text(row) for part in labels)), _TITLE_WIDTH, max_lines=2)
        axes.set_title(title, fontsize=9, parse_math=False)
        for part in (part for part in parts if isinstance(part.spec, Boxes)):
            _draw_boxes(axes, part, row, size, colours)
    if path is None:
        if pyplot.get_backend().lower() == "agg":
            warn('There is no screen or notebook to show the batch in. Save it, with `show(path="batch.png")`.')
        pyplot.show()
        return
    try:
        with storage.replacing(storage.absolute(name := storage.normalise(path))) as file:
            figure.savefig(file, format=os.path.splitext(name)[1][1:] or "png", bbox_inches="tight")
    finally:
        pyplot.close(figure)


def _as_rgb(images: np.ndarray) -> np.ndarray:
    """Values that plainly do not run from 0 to 255, as after normalising, are stretched to that."""
    values = np.nan_to_num(images[..., :3].astype(np.float32), posinf=0, neginf=0)
    low, high = values.min(), values.max()
    if images.dtype != np.uint8 and (low < 0 or not 32 < high <= 255):
        low = min(low, 0)
        values = (values - low) * 255 / ((high - low) or 1)
    return np.broadcast_to(values, (*values.shape[:3], 3)).round().astype(np.uint8)


def _resized(images: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return tf.image.resize(images, size, "nearest").numpy()


def _with_mask(images: np.ndarray, mask: Part, colours: Sequence[Any]) -> np.ndarray:
    """Id 0 stays clear, and the colours come round again after ten ids."""
    values = mask.values[: len(images), 0] if mask.values.ndim == 5 else mask.values[: len(images)]
    values = values[..., None] if values.ndim == 3 else values
    ids = values.argmax(-1, keepdims=True) if values.shape[-1] > 1 else values
    ids = _resized(ids.astype(np.int32), images.shape[1:3])
    mapping = {number: [255 * level for level in colour] for number, colour in enumerate(colours)}
    numbers = np.where(ids == 0, -1, (ids - 1) % len(colours)).astype(np.int32)
    return keras.visualization.draw_segmentation_masks(
        images, numbers, len(colours), mapping, 0.7, data_format="channels_last"
    )


def _draw_boxes(axes: Any, part: Part, row: int, size: Sequence[int], colours: Sequence[Any]) -> None:
    """Keras's own function needs OpenCV, which writes only ASCII, and into the pixels of a small image."""
    from matplotlib.patches import Rectangle

    sides = tf.constant(size, tf.float32)
    corners = (
        from_format(tf.cast(part.values["boxes"][row], tf.float32), part.spec.format, sides).numpy() * np.tile(size, 2)
        - 0.5
    )
    for (top, left, bottom, right), label in zip(corners, part.values["labels"][row].astype(int), strict=True):
        if label >= 0:
            colour = colours[label % len(colours)]
            axes.add_patch(
                Rectangle((left, top), right - left, bottom - top, fill=False, edgecolor=colour, linewidth=2)
            )
            tag = {"facecolor": colour, "pad": 1, "linewidth": 0}
            style = {"color": "white", "fontsize": 7, "va": "top", "bbox": tag, "parse_math": False, "clip_on": True}
            axes.text(left, top, printable(part.name_of(label))[:_TITLE_WIDTH], **style)
