"""Masks, depths and formats, and values that cannot be decoded."""

import struct
import zlib

import keras
import numpy as np
import PIL.Image
import pytest
import tensorflow as tf

from keras_dsops import Image, Mask, Skip, Tensor, parsed_tfrecords, verify, write_tfrecords
from keras_dsops.images.headers import image_size
from keras_dsops.tfdata.decoding.formats import DECODES_WEBP, declared_sizes
from tests.support.core import open_core
from tests.support.datasets import first, ids
from tests.support.pictures import encoded
from tests.support.records import sequence_example, write, write_shards
from tests.support.samples import picture
from tests.support.shapes import png

needs_webp = pytest.mark.skipif(not DECODES_WEBP, reason="this TensorFlow has no WebP decoder")


def decoded(tmp_path, values, spec, **keywords):
    return np.array(
        first(write(tmp_path / "a", [{"a": value} for value in values]), {"a": spec}, inputs="a", **keywords)
    )


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def hand_made_png(ids, depth, palette=b"", size=None):
    bits = np.unpackbits(ids.astype(">u2").view(np.uint8).reshape(*ids.shape, 2), axis=-1)[..., -depth:]
    rows = b"".join(b"\0" + np.packbits(row).tobytes() for row in bits.reshape(len(ids), -1))
    header = struct.pack(">IIBBBBB", *(size or ids.shape[::-1]), depth, 3 * bool(palette), 0, 0, 0)
    colours = chunk(b"tEXt", b"note\0PLTE") + chunk(b"PLTE", palette) + chunk(b"tRNS", b"\0") if palette else b""
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + colours
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def test_masks_give_their_stored_ids(tmp_path):
    grid, masks, expected = np.arange(15).reshape(3, 5) * 4099, [], []
    for depth, has_palette in [(1, 0), (2, 0), (4, 0), (8, 0), (16, 0), (1, 1), (2, 1), (4, 1), (8, 1)]:
        expected.append(grid % 2**depth)
        masks.append(hand_made_png(expected[-1], depth, np.random.default_rng(0).bytes(3 * 2**depth) * has_palette))
    masks += [png(np.stack([expected[3]] * channels, -1).astype(np.uint8)) for channels in (2, 3, 4)]
    found = decoded(tmp_path, masks, Mask())
    assert found[..., 0].tolist() == np.array([*expected, *[expected[3]] * 3]).tolist()
    assert set(np.unique(decoded(tmp_path, masks[4:5], Mask(size=(7, 4))))) <= set(expected[4].flat)


@pytest.mark.parametrize(("format", "message"), [("PNG", "holds colours"), ("JPEG", "not a PNG")])
def test_masks_that_hold_no_ids(tmp_path, format, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"record 0 .*{message}"):
        decoded(tmp_path, [encoded(picture(4, 4), format)], Mask())


def test_sixteen_bits(tmp_path):
    deep, usual = png(np.array([[1, 257], [30000, 65535]], np.uint16)), png(np.array([[0, 1], [2, 255]], np.uint8))
    assert decoded(tmp_path, [deep], Image(channels=1, dtype="uint16")).ravel().tolist() == [1, 257, 30000, 65535]
    floats = decoded(tmp_path, [deep, usual], Image(2, 1, "float32")).ravel()
    np.testing.assert_allclose(floats, [1 / 257, 1, 30000 / 257, 255, 0, 1, 2, 255], rtol=1e-6)
    for spec in (Image(), Image(2, dtype="float32", prescale=2)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"record 1 .*16 bits.*uint16"):
            decoded(tmp_path, [usual, deep], spec)


@needs_webp
@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
def test_webp(tmp_path, channels, mode):
    solid, clear = picture(6, 9), PIL.Image.new("RGBA", (9, 6), (200, 100, 50, 128))
    images = [encoded(each, "WEBP", lossless=lossless) for each in (solid, clear) for lossless in (True, False)]
    images.append(encoded(solid, "WEBP", save_all=True, append_images=[picture(6, 9, (0, 0, 0))], lossless=True))
    expected = np.stack([each.convert(mode) for each in (solid, solid, clear, clear, solid)]).reshape(5, 6, 9, channels)
    np.testing.assert_allclose(decoded(tmp_path, images, Image(channels=channels)), expected, atol=4)


def test_sizes_are_read_from_headers():
    forms = [("JPEG", {}), ("PNG", {}), ("GIF", {}), ("BMP", {})]
    forms += [("WEBP", {}), ("WEBP", {"lossless": True}), ("WEBP", {"exif": b"Exif\0\0II"})] * DECODES_WEBP
    images = [encoded(picture(300, 517), format, **options) for format, options in forms]
    images.append(images[3][:22] + struct.pack("<i", -300) + images[3][26:])
    assert declared_sizes("a", tf.constant(images)).numpy().tolist() == [[300, 517]] * len(images)
    assert list(map(image_size, images)) == [(300, 517)] * len(images)
    assert [image_size(value) for value in (b"", b"text", images[0][:170], images[1][:14])] == [None] * 4


def test_one_record_a_batch_may_have_any_size(tmp_path):
    rows = [{"a": png(np.full((n, 5), n, np.uint8)), "m": png(np.full((n, 5), n, np.uint8))} for n in (2, 3, 4)]
    file, features = write(tmp_path / "a", rows), {"a": Image(random_flip=True), "m": Mask(like="a")}
    for cache in (False, True):
        dataset = parsed_tfrecords(file, features, batch_size=1, cache=cache)
        found = sorted((batch["a"].shape, batch["m"].shape, batch["m"].max()) for batch in dataset.as_numpy_iterator())
        assert found == [((1, n, 5, 3), (1, n, 5, 1), n) for n in (2, 3, 4)]
    with pytest.raises(tf.errors.InvalidArgumentError, match="differing sizes"):
        list(parsed_tfrecords(file, dataset.schema, batch_size=2))
    alike = parsed_tfrecords(write(tmp_path / "b", rows[:1] * 2), features, batch_size=1)
    assert alike.element_spec["a"].shape == [None, 2, 5, 3]


GOOD = encoded(picture(4, 4), "JPEG")
HUGE_JPEG = GOOD.replace(b"\x08\0\x04\0\x04", b"\x08\xea\x60\xea\x60")
FAULTS = {
    "no image": (Image(4), GOOD, b"II*\0", "not a JPEG, PNG"),
    "empty": (Image(4), GOOD, b"", "not a JPEG, PNG"),
    "cut": (Image(4, random_crop=0.5), GOOD, GOOD[:200], "cut short or damaged"),
    "huge PNG": (Image(4), GOOD, hand_made_png(np.zeros((1, 1)), 8, size=(2**30, 2**30)), "the limit is 178,956,970"),
    "huge JPEG": (Image(4), GOOD, HUGE_JPEG, "declares 3600000000 pixels"),
    "other size": (Image(), GOOD, encoded(picture(5, 7), "PNG"), r"differing sizes: \(4, 4\) and \(5, 7\)"),
    "raw": (Tensor("float32", (2,)), bytes(8), bytes(9), "in 8 bytes, but has 9"),
    "serialized": (Tensor("int32", (2,)), *(tf.io.serialize_tensor([1] * n).numpy() for n in (2, 3)), r"shape \(3,\)"),
}


def with_a_fault(directory, good, bad):
    return write_shards(directory, [7, 13], ["", "GZIP"], lambda n: {"id": n, "value": bad if n == 12 else good})


@pytest.mark.parametrize("fault", FAULTS)
def test_a_value_that_does_not_decode_is_named_skipped_and_verified(tmp_path, fault):
    spec, good, bad, cause = FAULTS[fault]
    files, options = with_a_fault(tmp_path, good, bad), {"inputs": {"id": "id", "value": "value"}, "batch_size": 3}
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"00001-of-00002', record 5 at byte .*{cause}") as caught:
        list(parsed_tfrecords(files, {"value": spec}, **options))
    assert len(str(caught.value)) < 1200
    for opened in (open_core, parsed_tfrecords):  # The second finds the verdicts that the first has stored.
        with pytest.warns(UserWarning, match=f"Skipped 1 bad record:\n.*record 5 .*{cause}"):
            dataset = opened(files, {"value": spec}, on_error=Skip(1), **options)
    assert len(dataset) == 7 and sorted(ids(dataset)) == [*range(12), *range(13, 20)]
    assert not verify(files) and verify(files, decode={"value": spec}) == list(dataset._description.skipped)


def test_the_error_is_short_inside_fit(tmp_path):
    rows = [sequence_example({"y": 1}, {"clip": [GOOD, GOOD[:200] if n == 70 else GOOD]}) for n in range(80)]
    dataset = parsed_tfrecords(write(tmp_path / "é", rows), {"clip": Image(4)}, inputs="clip", label="y", shuffle=False)
    model = keras.Sequential([keras.layers.GlobalAveragePooling3D(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(tf.errors.InvalidArgumentError, match="é', record 70 ") as caught:
        model.fit(dataset, verbose=0)
    assert len(str(caught.value)) < 1500, str(caught.value)


def test_verify_finds_what_to_decode(tmp_path, command):
    rows = [{"photo": GOOD[: 200 if n == 0 else None], "name": "BMW", "exact": np.float64(n)} for n in range(3)]
    [path] = write_tfrecords(tmp_path, rows, float_dtype="float64")
    write(tmp_path / "more", [{"photo": png(np.zeros((2, 3), np.uint16)), "name": b"GIFT", "exact": bytes(3)}])
    faults = verify([path, tmp_path / "more"], decode=True)
    assert [(fault.record, fault.cause.split("'")[1]) for fault in faults] == [(0, "photo"), (0, "exact")]
    assert "1 fault in 1 of 1 file" in command("verify", "--decode", path, status=1)
