"""`convert` takes a folder of images as a person sees it, or refuses it."""

import io
import os
import re

import fsspec
import numpy as np
import pandas
import PIL.Image
import PIL.ImageOps
import pytest
import tensorflow as tf

from keras_dsops import infer_schema
from keras_dsops.tfdata.decoding.formats import DECODES_WEBP
from tests.support.pictures import encoded
from tests.support.records import stored_records
from tests.support.samples import folder, picture

PNG, TIFF = encoded(picture(4, 4), "PNG"), encoded(picture(4, 4), "TIFF")
PIXELS = np.random.default_rng(0).integers(256, size=(2, 3, 3), dtype="uint8").repeat(16, 0).repeat(16, 1)


@pytest.fixture
def converted(tmp_path, command):
    """The records that `in` gives, by their paths."""

    def run(*flags):
        [file] = command("convert", tmp_path / "in", f"{tmp_path}/out/", "--overwrite", "--json", *flags)["files"]
        return {record["path"][0].decode(): record for record in stored_records(file["path"])}

    return run


@pytest.fixture
def refusal(tmp_path, command):
    def run(*flags):
        text = command("convert", tmp_path / "in", f"{tmp_path}/refused/", *flags, status=1)
        assert not list(tmp_path.glob("refused/*"))
        return text

    return run


def lay_out(root, layout):
    """A name that ends in `/` is an empty folder."""
    folder(root, {name: PNG for name in layout.split() if not name.endswith("/")})
    for name in layout.split():
        if name.endswith("/"):
            (root / name).mkdir()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"cats/b.tiff": TIFF, "dogs/b.tiff": TIFF}, "it is not a JPEG"),
        ({"owls/a.tiff": TIFF, "owls/b.tiff": TIFF}, "it is not a JPEG"),
        ({"cats/z.png": PNG[:40], "dogs/z.png": PNG[:40]}, "it cannot be decoded"),
        ({"a.png": PNG, "b.png": PNG}, "it is in no class's folder"),
    ],
)
def test_a_file_that_cannot_be_used_needs_skip(tmp_path, converted, refusal, bad, cause):
    folder(tmp_path / "in", {"cats/a.png": PNG, "dogs/a.png": PNG, "cats/.DS_Store": b"", "dogs/Thumbs.db": b""} | bad)
    for flags in ([], ["--skip", 1, "--num-shards", 2]):
        assert re.search(f"2 files.*{min(bad)}': {cause}.*`--skip 2`", refusal(*flags), re.DOTALL)
    assert sorted(converted("--skip", 2)) == ["cats/a.png", "dogs/a.png"]


def test_a_bmp_with_no_suffix_is_an_image(tmp_path, converted):
    folder(tmp_path / "in", {"cats/a": encoded(picture(4, 4), "BMP"), "dogs/a.png": PNG})
    assert sorted(converted()) == ["cats/a", "dogs/a.png"]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("zip/set/cats/a.png zip/set/dogs/b.png", r"wrap '.*/in/zip/set'"),
        ("set/cats/a.png set/dogs/b.png output/", r"wrap '.*/in/set'"),
        ("set/cats/a.png set/dogs/b.png samples/c.png", r"wrap '.*/in/set'"),
        ("all/a.png", r"wrap '.*/in/all'"),
        ("images/a.png output/", r"wrap '.*/in/images'"),
        ("may/cats/a.png may/dogs/b.png june/cats/c.png june/dogs/d.png", r"hold 'cats', 'dogs'.*/in/june'"),
        ("cats/test/a.png cats/train/b.png dogs/test/c.png dogs/train/d.png", "hold 'test', 'train'"),
        ("train_images/a.png test_images/b.png", "the splits 'test_images', 'train_images'"),
        ("images/a.png masks/a.png", "'images', 'masks', named like.*write_tfrecords"),
        ("JPEGImages/a.png SegmentationClass/b.png", "'JPEGImages', 'SegmentationClass', named like"),
        ("scans/a.png lung_masks/a_mask.png", "'lung_masks', named like"),
        ("hr/elk.png hr/owl.png hr/yak.png lr/elk.png lr/owl.png lr/yak.png", "'hr', 'lr' have the same names"),
        ("x/1.jpg x/2.jpg x/3.jpg y/1.png y/2.png y/3.png", "'x', 'y' have the same names"),
    ],
)
def test_folders_that_may_not_be_classes_are_refused(tmp_path, refusal, layout, message):
    lay_out(tmp_path / "in", layout)
    assert re.search(f"{message}.*`--classes`.*`--no-classes`", refusal())


@pytest.mark.parametrize(
    "layout",
    [
        "cats/1.png cats/2.png cats/3.png dogs/1.png dogs/2.png dogs/3.png",
        "cats/images/a.png dogs/images/b.png",
        "jump/clip1/a.png jump/clip2/a.png walk/clip3/a.png",
        "with_masks/a.png without_masks/b.png",
        "bus/a.png test_tube/b.png train/c.png",
        "cats/a.png dogs/",
    ],
)
def test_ordinary_classes_need_no_flag(tmp_path, converted, layout):
    lay_out(tmp_path / "in", layout)
    assert all(path.startswith(record["label"][0].decode()) for path, record in converted().items())
    assert list(infer_schema(tmp_path / "out")["label"].names) == sorted({n.split("/")[0] for n in layout.split()})


def test_a_flag_settles_whether_folders_are_classes(tmp_path, converted, refusal):
    lay_out(tmp_path / "in", "a.png")
    assert "no classes" in refusal("--classes")
    lay_out(tmp_path / "in", "gloves/a.png masks/b.png")
    assert [sorted(record) for record in converted("--no-classes").values()] == [["image", "path"]] * 3
    labels = {path: record["label"] for path, record in converted("--classes", "--skip", 1).items()}
    assert labels == {"gloves/a.png": [b"gloves"], "masks/b.png": [b"masks"]}


def exif_of(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def with_late_exif(png, orientation):
    """The chunk stands after the pixels, where Pillow does not look until it has decoded them."""
    marked = encoded(picture(1, 1), "PNG", exif=exif_of(orientation))
    chunk = marked[marked.index(b"eXIf") - 4 : marked.index(b"IDAT") - 4]
    return png[:-12] + chunk + png[-12:]


def test_photos_are_stored_upright(tmp_path, converted):
    photo = PIL.Image.fromarray(PIXELS)
    files = {f"{n}.jpg": encoded(photo, "JPEG", exif=exif_of(n), subsampling=n % 3) for n in range(2, 9)}
    files |= {f"{mode}.jpg": encoded(photo.convert(mode), "JPEG", exif=exif_of(6)) for mode in ("L", "CMYK")}
    files |= {f"{mode}.png": encoded(photo.convert(mode), "PNG", exif=exif_of(8)) for mode in ("RGBA", "P")}
    files["phone.jpg"] = encoded(photo, "MPO", exif=exif_of(6), save_all=True, append_images=[photo])
    files["late.png"] = with_late_exif(encoded(photo, "PNG"), 6)
    files |= {"a.webp": encoded(photo, "WEBP", exif=exif_of(6))} if DECODES_WEBP else {}
    folder(tmp_path / "in", files)
    records = converted()
    for name, original in files.items():
        expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(original)))
        stored = PIL.Image.open(io.BytesIO(records[name]["image"][0]))
        assert (stored.size, stored.mode, dict(stored.getexif())) == (expected.size, expected.mode, {}), name
        assert np.abs(np.int16(stored) - np.int16(expected)).mean() <= (3 if name.endswith("jpg") else 0), name


@pytest.mark.parametrize("channels", [1, 3])
def test_a_turned_png_keeps_its_16_bits(tmp_path, converted, channels):
    depths = np.arange(6 * channels, dtype="uint16").reshape(2, 3, channels) * 1001
    folder(tmp_path / "in", {"a.png": with_late_exif(tf.io.encode_png(depths).numpy(), 6)})
    stored = tf.io.decode_png(converted()["a.png"]["image"][0], dtype=tf.uint16)
    np.testing.assert_array_equal(stored, np.rot90(depths, -1))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_photo_that_needs_no_turn_keeps_its_bytes(tmp_path, converted):
    marks = [exif_of(0), exif_of(1), exif_of(9), exif_of(6)[:16], exif_of(6)[:11], b"Exif\0\0nonsense"]
    files = {
        f"{number}.{format}": encoded(picture(4, 6), format, exif=exif)
        for number, exif in enumerate(marks)
        for format in ("JPEG", "PNG")
    }
    folder(tmp_path / "in", files)
    assert {path: record["image"][0] for path, record in converted().items()} == files


@pytest.mark.parametrize("kind", ["images", "parquet"])
@pytest.mark.parametrize(("target", "message"), [("..", "has no end"), ("../..", "has no end"), ("../b", "twice")])
def test_a_link_that_leads_to_files_again_is_refused(tmp_path, refusal, kind, target, message):
    data = PNG if kind == "images" else pandas.DataFrame({"id": [1]}).to_parquet()
    folder(tmp_path / "in", {"a/1": data, "b/2": data})
    (tmp_path / "in/a/link").symlink_to(target)
    assert re.search(f"in/a/link'.*{message}.*Remove the link", refusal())


def test_a_link_to_a_folder_elsewhere_is_followed(tmp_path, converted):
    lay_out(tmp_path, "in/cats/a.png store/b.png")
    (tmp_path / "in/dogs").symlink_to(tmp_path / "store")
    assert sorted(converted()) == ["cats/a.png", "dogs/b.png"]


@pytest.mark.parametrize("flags", [[], ["--from", "images"], ["--from", "parquet"]])
def test_the_depth_of_folders_has_a_limit(tmp_path, refusal, flags):
    paths = [f"{tmp_path}/in" + "/a" * level for level in range(1100)]
    for path in paths:
        os.mkdir(path)
    try:
        assert "over 32 folders deep" in refusal(*flags)
    finally:
        for path in reversed(paths):  # pytest's own removal would run out of stack.
            os.rmdir(path)


def test_a_store_is_walked_like_a_disk(tmp_path, command):
    store, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    table = pandas.DataFrame({"id": [1]}).to_parquet()
    store.pipe({f"{root}/day=3/a.parquet": table, f"{root}/day=3_$folder$": b""})
    try:
        [file] = command("convert", root, tmp_path / "out", "--json")["files"]
        assert stored_records(file["path"]) == [{"id": [1], "day": [3]}]
        store.pipe(root + "/a" * 40 + "/a.parquet", table)
        assert "over 32 folders deep" in command("convert", root, tmp_path / "deep", status=1)
    finally:
        store.rm(root, recursive=True)
