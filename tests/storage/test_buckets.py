"""Everything that takes a path, on moto's S3 and on emulators of GCS and Azure."""

import itertools
import re

import numpy as np
import pandas
import pytest
import tensorflow as tf

from keras_dsops import (
    DataError,
    Schema,
    Skip,
    Tuning,
    build_index,
    export,
    infer_schema,
    parsed_tfrecords,
    verify,
    write_tfrecords,
)
from keras_dsops.callbacks import Resume
from tests.support import core
from tests.support.datasets import ids
from tests.support.models import Regressor, compiled
from tests.support.modes import open_in
from tests.support.processes import finish, start_python
from tests.support.records import example, flipped, numbered_row, write, write_shards
from tests.support.stores import client, contents, new_bucket, running_azure, running_gcs, running_s3, upload

on_each_store = pytest.mark.parametrize("bucket", ["s3", "gs", "az"], indirect=True)


@pytest.fixture(scope="module")
def s3():
    with running_s3() as server, running_gcs():
        yield server


@pytest.fixture(scope="module")
def azure():
    with running_azure():
        yield


@pytest.fixture
def bucket(s3, request):
    if (scheme := getattr(request, "param", "s3")) == "az":
        request.getfixturevalue("azure")
    yield new_bucket(scheme)
    s3.before = lambda method, path: None


def read(files, **keywords):
    return ids(parsed_tfrecords(files, shuffle=False, **keywords))


@on_each_store
@pytest.mark.parametrize("mode", ["fast", "streamed", "cached"])
def test_the_batches_are_those_of_local_files(tmp_path, bucket, mode):
    write_shards(tmp_path, [900, 0, 350, 41], ["", "", "GZIP", "ZLIB"])
    options = {"seed": 3, "batch_size": 16, "tuning": {"memory_budget": 2**16}}
    options |= {"index": True} if mode == "fast" else {}
    remote, local = open_in(mode, upload(tmp_path, f"{bucket}/a b"), **options), open_in(mode, tmp_path, **options)
    for _ in range(2):
        assert (found := ids(remote)) == ids(local) and sorted(found) == list(range(1291))


@on_each_store
def test_every_way_of_naming_files(tmp_path, bucket):
    write_shards(tmp_path / "set", [2, 1])
    write(tmp_path / "set-extra" / "deep" / "b[1].tfrecord", [{"id": 3}])
    for sidecar in ("_SUCCESS", "info.json", ".hidden"):
        (tmp_path / "set" / sidecar).write_text("{}")
    upload(tmp_path, bucket)
    for name in ("set", "set/", "set/part", "set/part@2", "set/*", "s?t/part-*", "**/part-*"):
        assert read(f"{bucket}/{name}") == [0, 1, 2], name
    assert read(f"{bucket}/set-extra/deep/b[1].tfrecord") == read(f"{bucket}/**/*.tfrecord") == [3]
    with pytest.raises(FileNotFoundError, match="Did you mean 'set'"):
        read(f"{bucket}/sets")
    with pytest.raises(FileNotFoundError, match="no-such-bucket"):
        read(bucket.replace("bucket", "no-such-bucket") + "/a")


@pytest.mark.parametrize("marker", ["set", "set/"])
def test_an_empty_object_with_a_directorys_name_hides_nothing(tmp_path, s3, bucket, marker):
    upload(write_shards(tmp_path, [2, 1]), f"{bucket}/set")
    s3.put(f"{bucket}/{marker}", b"")
    for name in ("set", "set/", "set/*", "s*/*", "**"):
        assert read(f"{bucket}/{name}") == [0, 1, 2], name


@on_each_store
def test_a_bucket_is_indexed_first_and_gives_the_order_of_a_disk(tmp_path, bucket):
    upload(write_shards(tmp_path, [30, 13], ["", "GZIP"]), bucket)
    indexed, local = parsed_tfrecords(bucket, seed=0), parsed_tfrecords(tmp_path, seed=0)
    assert indexed.num_records == 43 and ids(indexed) == ids(local) and len(contents(bucket)) == 2


@on_each_store
@pytest.mark.parametrize("beside", [False, True])
def test_an_object_of_the_same_size_is_noticed(tmp_path, bucket, beside):
    def put(middle):
        rows = ({"id": 1000 + (middle if number == 500 else number)} for number in range(1000))
        client(bucket).pipe(f"{bucket}/a", write(tmp_path / "a", rows).read_bytes())

    put(500)
    streamed = parsed_tfrecords(bucket, index=False)
    build_index(bucket, beside=beside)
    indexed = parsed_tfrecords(bucket)
    put(7)
    for dataset in (indexed, streamed):
        with pytest.raises(tf.errors.OpError, match=f"{bucket}/a' has changed"):
            ids(dataset)
    assert read(bucket, index=True)[499:502] == [1499, 1007, 1501]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("left", [0, 100, None])
def test_an_object_that_shrinks_or_goes_is_named(tmp_path, bucket, index, left):
    dataset = parsed_tfrecords(upload(write_shards(tmp_path, [300]), bucket), index=index)
    name = f"{bucket}/part-00000-of-00001"
    client(bucket).rm(name) if left is None else client(bucket).pipe(name, client(bucket).cat_file(name)[:left])
    with pytest.raises(tf.errors.OpError, match=name):
        ids(dataset)


@on_each_store
def test_damage(tmp_path, bucket, command):
    path = write(tmp_path / "a", map(numbered_row, range(9)))
    path.write_bytes(flipped(path.read_bytes(), 20))
    [fault], [local] = verify(upload(tmp_path, bucket)), verify(path)
    assert (fault.path, fault.record, fault.cause) == (f"{bucket}/a", 0, local.cause)
    assert f"{bucket}/a" in command("verify", bucket, status=1)
    with pytest.raises(DataError, match="record 0"):
        read(bucket)
    with pytest.warns(UserWarning, match="record 0"):
        assert read(bucket, on_error=Skip(1), index=True) == list(range(1, 9))


@on_each_store
def test_writing_schemas_and_commands(bucket, command):
    pixels = np.arange(120, dtype="uint8").reshape(20, 2, 3)
    names = write_tfrecords(f"{bucket}/d/train", {"id": np.arange(20), "pixels": pixels}, num_shards=2)
    assert names == [f"{bucket}/d/train-0000{number}-of-00002.tfrecord" for number in range(2)]
    dataset = parsed_tfrecords(f"{bucket}/d/train", shuffle=False)
    np.testing.assert_array_equal(next(iter(dataset))["pixels"], pixels, strict=True)
    assert dataset.num_records == 20
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_tfrecords(f"{bucket}/d/train", {"id": np.arange(3)})
    write_tfrecords(f"{bucket}/d/train", {"id": np.arange(3)}, compression="GZIP", overwrite=True)
    shard = "train-00000-of-00001.tfrecord.gz"
    assert set(contents(bucket)) == {f"d/{shard}", "d/_train.schema.json", f"d/_keras_dsops/{shard}.index"}
    infer_schema(f"{bucket}/d").save(f"{bucket}/schema.json")
    assert read(f"{bucket}/d", features=Schema.load(f"{bucket}/schema.json")) == [0, 1, 2]
    assert command("inspect", f"{bucket}/d", "--json")["files"][0]["compression"] == "GZIP"
    assert command("head", f"{bucket}/d", "-n", 1, "--json")["records"][0]["features"] == {"id": [0]}
    assert command("index", f"{bucket}/d", "--beside", "--json")["records"] == 3


def test_convert_and_stats(bucket, command):
    with client(bucket).open(f"{bucket}/in/day=3/a.parquet", "wb") as file:
        pandas.DataFrame({"id": range(50)}).to_parquet(file)
    command("convert", f"{bucket}/in", f"{bucket}/out/", "--shuffle", "--num-shards", 2)
    assert sorted(order := read(f"{bucket}/out", inputs="id")) == list(range(50)) != order
    assert command("stats", f"{bucket}/out", "--json")["features"]["day"]["commonest"] == [{"value": 3, "count": 50}]


def test_no_bucket_is_created(bucket):
    with pytest.raises(FileNotFoundError, match="s3://mistyped/"):
        write_tfrecords("s3://mistyped/a", {"id": np.arange(3)})
    assert not client(bucket).exists("s3://mistyped")


@pytest.mark.filterwarnings("ignore:An earlier write", "ignore:The new shards are in place")
def test_a_write_that_is_cut_off_at_any_request_shows_one_whole_set_or_an_error(s3, bucket):
    """From the cut on the store refuses every change, which leaves what a kill would."""
    old, new, seen = [0, 1, 2, 3], [10, 11, 12, 13], set()
    for cut in itertools.count():
        target, changes = f"{bucket}/{cut}/a", itertools.count()
        write_tfrecords(target, {"id": np.array(old)}, num_shards=2)
        s3.before = lambda method, _, cut=cut, changes=changes: (
            method not in "GET HEAD" and next(changes) >= cut and 403
        )
        try:
            write_tfrecords(target, {"id": np.array(new)}, num_shards=2, overwrite=True)
        except PermissionError:
            is_done = False
        else:
            is_done = True
        s3.before = lambda method, path: None
        try:
            seen.add(tuple(found := core.ids_in(f"{target}-*")))
            assert found in (old, new)
        except FileNotFoundError:
            seen.add("an error")
        with pytest.raises(FileExistsError, match="overwrite=True"):
            write_tfrecords(target, {"id": np.arange(1)})
        assert core.ids_in(target) == core.ids_in(f"{bucket}/{cut}") == (new if is_done else old)
        if is_done:
            break
    assert seen == {tuple(old), tuple(new), "an error"}


def test_a_killed_writer_leaves_no_shard(bucket):
    script = """
import os, sys, keras_dsops
def rows():
    yield from ({"id": number, "pad": bytes(2000)} for number in range(20_000))
    os.kill(os.getpid(), 9)
keras_dsops.write_tfrecords(sys.argv[1], rows(), records_per_shard=4000)
"""
    finish(start_python("-c", script, f"{bucket}/a"), status=-9)
    assert (left := contents(bucket)) and all(re.fullmatch(r"\.\w+\.partial", name) for name in left)
    with pytest.raises(FileNotFoundError, match="No TFRecord files"):
        read(bucket)


@on_each_store
def test_resume_and_export(tmp_path, bucket):
    files = upload(write_shards(tmp_path / "data", [30, 13]), f"{bucket}/data")

    def fit(epochs, directory):
        dataset, model = parsed_tfrecords(files, label="y", seed=0, index=True), compiled(Regressor())
        history = model.fit(dataset, epochs=epochs, callbacks=[Resume(directory, dataset, 1)], verbose=0)
        return model, dataset, history.epoch

    fit(2, f"{bucket}/saved")
    model, dataset, epochs = fit(3, f"{bucket}/saved")
    assert epochs == [2] and len(client(bucket).ls(f"{bucket}/saved")) == 2
    np.testing.assert_equal(model.get_weights(), fit(3, tmp_path / "saved")[0].get_weights())
    export(model, f"{bucket}/model", dataset)
    for name, data in contents(f"{bucket}/model").items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    loaded = tf.saved_model.load(tmp_path / "model")
    served = loaded.serve([example(numbered_row(4))])
    np.testing.assert_allclose(served, model({"id": np.array([4]), "x": np.array([[1.0, 2.0]], "float32")}))


@pytest.mark.parametrize("options", [{"service": "grpc://localhost:1"}, {"tuning": Tuning(reader="portable")}])
def test_workers_that_cannot_read_the_scheme_are_an_error_at_once(tmp_path, s3, bucket, options):
    upload(write_shards(tmp_path, [3]), bucket)
    s3.reset()
    with pytest.raises(ValueError, match=f"only TensorFlow's file systems, which cannot read '{bucket}/part"):
        parsed_tfrecords(bucket, **options)
    assert not any("part" in path for _, path, _ in s3.requests)
