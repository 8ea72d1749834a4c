"""BMPs and GIFs, against Pillow, and headers that understate a picture's size."""

import io
import struct

import keras
import numpy as np
import PIL.Image
import pytest
import tensorflow as tf

from keras_dsops import Image, Mask, Tensor, export, parsed_tfrecords, verify
from keras_dsops.schema.pictures import UnconvertedImage
from keras_dsops.tfdata.decoding.formats import DECODES_WEBP
from tests.support.bombs import filled
from tests.support.datasets import first
from tests.support.pictures import bmp, encoded, gif, gif_frame
from tests.support.records import example, write
from tests.support.samples import picture

RANDOM = np.random.default_rng(0)
WORDS, PALETTE = RANDOM.integers(0, 2**32, (3, 11)), RANDOM.integers(0, 256, (256, 3))
GREYS = PALETTE[:, [0, 0, 0]]
BGRA = (0xFF0000, 0xFF00, 0xFF, 0xFF000000)
BMPS = {
    **{f"{depth} bits": bmp(WORDS % 2**depth, depth, PALETTE[: 2**depth]) for depth in (1, 4, 8)},
    **{f"header of {size}": bmp(WORDS % 256, 8, PALETTE, header=size) for size in (12, 64, 108, 124)},
    "short palette": bmp(WORDS % 5, 8, PALETTE[:5]),
    "uncounted palette": bmp(WORDS % 16, 4, PALETTE[:16], colours=0),
    "top down": bmp(WORDS % 256, 8, PALETTE, top_down=True),
    "grey": bmp(WORDS % 256, 8, GREYS),
    "555": bmp(WORDS % 2**16, 16),
    "565": bmp(WORDS % 2**16, 16, masks=(0xF800, 0x7E0, 0x1F)),
    "24 bits and trailing bytes": bmp(WORDS % 2**24, 24) + bytes(2),
    "24 bits, top down": bmp(WORDS % 2**24, 24, top_down=True),
    "unused alpha": bmp(WORDS, 32),
    "alpha": bmp(WORDS, 32, masks=BGRA, header=124),
    "other order": bmp(WORDS, 32, masks=(0xFF000000, 0xFF0000, 0xFF00, 0), header=108),
}


def decoded(tmp_path, values, spec):
    return np.array(first(write(tmp_path / "a", [{"a": value} for value in values]), {"a": spec}, inputs="a"))


def by_pillow(value, mode):
    return np.atleast_3d(PIL.Image.open(io.BytesIO(value)).convert(mode))


@pytest.mark.parametrize(
    ("channels", "mode", "dtype"), [(1, "L", "uint8"), (4, "RGBA", "uint16"), (3, "RGB", "float32")]
)
def test_bmps_have_the_colours_that_pillow_gives(tmp_path, channels, mode, dtype):
    found = decoded(tmp_path, BMPS.values(), Image(channels=channels, dtype=dtype)) // (256 if dtype == "uint16" else 1)
    for (kind, value), pixels in zip(BMPS.items(), found, strict=True):
        is_rounded = channels == 1 or kind in ("555", "565")
        np.testing.assert_allclose(pixels, by_pillow(value, mode), atol=is_rounded, err_msg=kind)
    assert not verify(tmp_path / "a", decode={"a": Image(2)})


@pytest.mark.parametrize(("kind", "mode"), [("grey", "L"), ("unused alpha", "RGB"), ("8 bits", "RGB")])
def test_an_unconverted_bmp_has_its_own_channels(tmp_path, kind, mode):
    from keras_dsops.tfdata.decoding.formats import as_stored

    expected = by_pillow(BMPS[kind], mode).tolist()
    assert decoded(tmp_path, [BMPS[kind]], UnconvertedImage(channels=len(mode))).tolist() == [expected]
    assert as_stored("a", tf.constant(BMPS[kind]), tf.uint8).numpy().tolist() == expected


def test_a_gif_gives_its_first_frame(tmp_path):
    frames = [PIL.Image.fromarray(RANDOM.integers(0, 256, (40, 50, 3), np.uint8)) for _ in range(3)]
    gifs = [
        encoded(frames[0], "GIF", interlace=True),
        encoded(frames[0], "GIF", save_all=True, append_images=frames[1:], comment=b",;\0" * 200, loop=0),
        gif((40, 50), gif_frame((40, 50)), gif_frame((300, 300))),
    ]
    assert decoded(tmp_path, gifs, Image()).tolist() == [by_pillow(each, "RGB").tolist() for each in gifs]


def test_a_small_frame_keeps_its_place(tmp_path):
    expected = np.zeros((1, 5, 6, 3))
    expected[0, 1:3, 2:5] = 200, 40, 10
    assert decoded(tmp_path, [gif((5, 6), gif_frame((2, 3), (1, 2)))], Image((5, 6))).tolist() == expected.tolist()


def test_an_exported_model_decodes_and_checks_as_the_dataset_does(tmp_path):
    pictures = [BMPS["8 bits"], BMPS["565"], gif((3, 11), gif_frame((3, 11)))]
    rows = [{"a": value, "b": filled([2])} for value in pictures]
    features = {"a": Image(dtype="float32"), "b": Tensor("float32", (2,))}
    dataset = parsed_tfrecords(write(tmp_path / "a", rows), features, shuffle=False)
    inputs = {"a": keras.Input((3, 11, 3), name="a"), "b": keras.Input((2,), name="b")}
    export(keras.Model(inputs, inputs["a"] * inputs["b"][:, :1, None, None]), tmp_path / "model", dataset)
    serve = tf.saved_model.load(tmp_path / "model").signatures["serving_default"]
    [answer] = serve(examples=tf.constant(list(map(example, rows)))).values()
    np.testing.assert_allclose(answer, [by_pillow(value, "RGB") for value in pictures], atol=1)
    large_frame = gif((3, 11), gif_frame((300, 300)))
    for change, cause in [({"a": large_frame}, "larger than its header"), ({"b": filled([2**23])}, "repeats a value")]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=cause):
            serve(examples=tf.constant([example(rows[0] | change)]))


PNG = encoded(picture(30, 30), "PNG")
FAULTS = {
    "RLE": (bmp(WORDS % 256, 8, PALETTE, compression=1), "compressed BMP"),
    "cut BMP": (BMPS["8 bits"][:-1], "BMP that is cut short"),
    "no palette": (bmp(WORDS % 256, 8), "lacks its palette"),
    "large frame": (gif((2, 2), gif_frame((300, 300))), "larger than its header"),
    "cut GIF": (gif((300, 300), gif_frame((300, 300)))[:-20], "GIF that is cut short"),
    "late PNG header": (PNG[:8] + struct.pack(">I4sIII", 8, b"teSt", 1, 1, 0) + PNG[8:], "not a JPEG, PNG"),
}
if DECODES_WEBP:
    BARE = encoded(picture(30, 30), "WEBP", lossless=True)[20:]
    FAULTS["WebP with no chunk"] = (b"RIFF" + struct.pack("<I", len(BARE) + 4) + b"WEBP" + BARE, "not a JPEG, PNG")


def test_pictures_that_would_be_misread_are_refused_and_verified(tmp_path):
    file = write(tmp_path / "a", [{"a": value} for value, _ in FAULTS.values()])
    faults = verify(file, decode={"a": Image(4)})
    assert [fault.record for fault in faults] == list(range(len(FAULTS)))
    assert all(cause in fault.cause for fault, (_, cause) in zip(faults, FAULTS.values(), strict=True)), faults
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"record 0 .*compressed BMP"):
        decoded(tmp_path, [FAULTS["RLE"][0]], Image(4))


def test_a_palette_bmp_is_no_mask(tmp_path):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not a PNG\. Store its ids in a grey or palette PNG"):
        list(parsed_tfrecords(write(tmp_path / "a", [{"a": BMPS["8 bits"]}]), {"a": Mask()}))
