"""Pictures of coloured rectangles, with the masks and boxes that belong to them."""

import numpy as np
import PIL.Image

from keras_dsops import Boxes, Image, Mask
from tests.support.pictures import encoded

IDS = (3, 7, 200)  # Of a red, a green and a blue one. Averaging any of them with another, or with 0, gives a new id.
NAMES = (b"red", b"green", b"blue")
FILL = 255


def png(pixels, **options):
    return encoded(PIL.Image.fromarray(pixels), "PNG", **options)


def drawing(number, size=None, format="PNG"):
    """Each rectangle lies in its own third of the width. A record has from none to all three."""
    random = np.random.default_rng(number)
    height, width = size or random.integers(60, 200, 2).tolist()
    image, ids = np.zeros((height, width, 3), np.uint8), np.zeros((height, width), np.uint8)
    shown, corners = random.permutation(3)[: (number + 3) % 4], []
    for kind in shown:
        top, left = random.integers(0, height // 2), kind * width // 3 + random.integers(0, width // 9)
        bottom, right = (
            top + random.integers(height // 4, height // 2),
            left + random.integers(width // 6, width * 2 // 9),
        )
        image[top:bottom, left:right, kind], ids[top:bottom, left:right] = 255, IDS[kind]
        corners.append([top / height, left / width, bottom / height, right / width])
    sides = dict(zip(("ymin", "xmin", "ymax", "xmax"), np.reshape(corners, (-1, 4)).T, strict=True))
    options = {"quality": 100, "subsampling": 0} if format == "JPEG" else {}
    return {
        "id": number,
        "image": encoded(PIL.Image.fromarray(image), format, **options),
        "twice": png(image.repeat(2, 0).repeat(2, 1)),
        "mask": png(ids),
        "kinds": [NAMES[kind] for kind in shown] or None,
        **{f"box/{side}": values if len(shown) else None for side, values in sides.items()},
    }


def image_group(image, **boxes):
    return {
        "image": image,
        "twice": Image(like="image"),
        "mask": Mask(like="image", fill=FILL),
        "boxes": Boxes("box", like="image", labels="kinds", **boxes),
    }


def corners_of(is_inside):
    rows, columns = np.nonzero(is_inside)
    return [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]


def assert_aligned(batch, class_names, slack=1.5, has_tight_boxes=True, brightest_margin=0):
    """Masks and `"rel_yxyx"` boxes cover the rectangles of the images, to within `slack` pixels. Counts the boxes."""
    count = 0
    for row, image in enumerate(batch["image"]):
        mask, size = batch["mask"][row, ..., 0], np.tile(image.shape[:2], 2)
        boxes, labels = batch["boxes"]["boxes"][row], batch["boxes"]["labels"][row]
        assert set(np.unique(mask)) <= {0, FILL, *IDS} and image[mask == FILL].max(initial=0) <= brightest_margin
        assert (boxes[labels < 0] == -1).all()
        by_name = {class_names[label]: box * size for label, box in zip(labels, boxes, strict=True) if label >= 0}
        for kind, name in enumerate(NAMES):
            box, is_bright = by_name.get(name.decode()), image[..., kind] > 127
            is_solid = box is not None and min(box[2:] - box[:2]) > 2 * slack
            for is_inside in (
                is_bright,
                mask == IDS[kind],
                *([batch["twice"][row, ..., kind] > 127] * ("twice" in batch)),
            ):
                if is_solid and has_tight_boxes:
                    np.testing.assert_allclose(corners_of(is_inside), box, atol=slack)
                elif is_inside.any() and has_tight_boxes:
                    assert min(np.diff(np.reshape(corners_of(is_inside), (2, 2)), axis=0)[0]) <= 3 * slack
                elif is_inside.sum() > 20:
                    found = np.array(corners_of(is_inside))
                    assert np.all(found[:2] >= box[:2] - slack) and np.all(found[2:] <= box[2:] + slack)
            count += is_solid
    return count
