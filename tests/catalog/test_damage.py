"""No cut or flipped byte goes unnoticed, and `Skip` loses only what is bad."""

import dataclasses
import gzip
import itertools
import re
import struct
import tracemalloc
import warnings
import zipfile
import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_dsops.catalog.shards
from keras_dsops import DataError, Skip, Tuning, build_index, parsed_tfrecords, verify
from keras_dsops.catalog import indexing
from keras_dsops.catalog.shards import open_shards
from keras_dsops.loader.arguments import Arguments
from keras_dsops.loader.building import indexes_for
from keras_dsops.plan.split import FractionSide
from keras_dsops.records import checksums, framing
from keras_dsops.tfdata.factory import datasets_of
from tests.support.datasets import ids, ids_in
from tests.support.models import Recorder
from tests.support.modes import every_file_mode, open_in
from tests.support.mutation import entry, field
from tests.support.quick import examples
from tests.support.records import example, flipped, frames, numbered_row, write

ENCODERS = {"plain": bytes, "GZIP": gzip.compress, "ZLIB": zlib.compress}
every_encoding = pytest.mark.parametrize("encoding", ENCODERS)


def scanned(path, run_bytes=framing.RUN_BYTES):
    items = list(framing.scan(str(path), run_bytes))
    runs = [item for item in items if isinstance(item, framing.Run)]
    return [payload for run in runs for payload in run.payloads()], [i for i in items if isinstance(i, framing.Damage)]


@settings(max_examples=examples(100))
@given(st.lists(st.binary(max_size=300), max_size=20), st.sampled_from(["", "GZIP", "ZLIB"]), st.integers(1, 2000))
def test_framing_reads_what_tensorflow_wrote(tmp_path_factory, payloads, compression, run_bytes):
    path = write(tmp_path_factory.mktemp("data") / "a", payloads, compression)
    assert scanned(path, run_bytes) == (payloads, [])


@settings(max_examples=examples(300))
@given(st.lists(st.binary(max_size=6000), min_size=2, max_size=8), st.data(), st.integers(1, 255), st.integers(1, 9000))
def test_one_flipped_byte_costs_exactly_its_record(tmp_path_factory, payloads, data, bits, run_bytes):
    whole, victim = list(map(checksums.frame, payloads)), data.draw(st.integers(0, len(payloads) - 1))
    whole[victim] = flipped(whole[victim], data.draw(st.integers(0, len(whole[victim]) - 1)), bits)
    path = tmp_path_factory.mktemp("data") / "a"
    path.write_bytes(b"".join(whole))
    found, [fault] = scanned(path, run_bytes)
    assert found == payloads[:victim] + payloads[victim + 1 :]
    assert (fault.record, fault.offset, fault.lost) == (victim, sum(map(len, whole[:victim])), 1)


@every_encoding
@pytest.mark.parametrize("index", [True, False])
def test_sweep_of_every_cut_and_flip(tmp_path, encoding, index):
    records = frames(4)
    sound = ENCODERS[encoding](b"".join(records))
    boundaries = set(itertools.accumulate(map(len, records))) if encoding == "plain" else ()
    cuts = [sound[:size] for size in range(len(sound)) if size not in boundaries]
    flips = [flipped(sound, position, bits) for position in range(len(sound)) for bits in (1, 0xFF)]
    harmless = 0
    for number, data in enumerate(cuts + flips):
        path = tmp_path / f"variant-{number}"
        path.write_bytes(data)
        try:
            dataset = parsed_tfrecords(path, shuffle=False, index=index)
        except ValueError as error:
            assert str(path) in str(error) and (not data or re.search(r"record \d+ at byte \d+", str(error)))
        else:
            # A gzip header has a time and an OS, and deflate has spare bits, that no checksum covers.
            assert number >= len(cuts) and encoding != "plain"
            assert scanned(path)[0] == [record[12:-4] for record in records] and ids(dataset) == [0, 1, 2, 3]
            harmless += 1
    assert harmless < 20


@every_encoding
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(
    "harm", [lambda data: data[:-5], lambda data: flipped(data, len(data) - 30)], ids=["cut", "flip"]
)
def test_damage_that_appears_later_stops_fit(tmp_path, encoding, index, harm):
    path = tmp_path / "late"
    path.write_bytes(ENCODERS[encoding](b"".join(frames(200))))
    dataset = parsed_tfrecords(path, label="y", index=index)
    path.write_bytes(harm(path.read_bytes()[:-9]))
    with pytest.raises(tf.errors.OpError, match=r"late', record \d+ at byte \d+"):
        Recorder().record(dataset)


def test_the_portable_reader_notices_a_cut(tmp_path):
    path = write(tmp_path / "a", map(numbered_row, range(50)))
    dataset = open_in("portable", path)
    path.write_bytes(b"".join(frames(30)))
    with pytest.raises(tf.errors.OpError, match="fewer records"):
        ids(dataset)


def test_a_cut_between_records_is_caught_against_an_index(tmp_path):
    beside, cached = (write(tmp_path / name / "a", map(numbered_row, range(9))) for name in ("beside", "cached"))
    build_index(beside, beside=True)
    build_index(cached)
    for path in (beside, cached):
        path.write_bytes(path.read_bytes()[: sum(map(len, frames(5)))])
        assert [(fault.record, fault.lost) for fault in verify(path)] == [(5, 4)]
        with pytest.raises(ValueError, match="had 9 records"):
            parsed_tfrecords(path)
    assert verify(cached) and build_index(cached) == 5 and not verify(cached)
    build_index(beside, beside=True)
    assert parsed_tfrecords(beside).num_records == 5


@pytest.mark.parametrize("encoding", ["GZIP", "ZLIB"])
@every_file_mode
def test_concatenated_streams_are_read_whole_or_refused(tmp_path, encoding, mode):
    (tmp_path / "a").write_bytes(b"".join(map(ENCODERS[encoding], frames(3))))
    if (mode, encoding) == ("portable", "ZLIB"):
        with pytest.raises(tf.errors.OpError, match="fewer records"):
            ids(open_in(mode, tmp_path))
    else:
        assert ids(open_in(mode, tmp_path, shuffle=False)) == [0, 1, 2]


BAD_RECORDS = {
    "payload": flipped(frames(38)[37], 20),
    "length": flipped(frames(38)[37], 1),
    "proto": checksums.frame(b"\xff not a proto"),
    "dtype": checksums.frame(example(numbered_row(37) | {"y": b"one"})),
}


@every_file_mode
@pytest.mark.parametrize("encoding", ["plain", "GZIP"])
@pytest.mark.parametrize("kind", BAD_RECORDS)
def test_one_bad_record_among_100_costs_one(tmp_path, mode, encoding, kind):
    records = frames(100)
    records[37] = BAD_RECORDS[kind]
    (tmp_path / "a").write_bytes(ENCODERS[encoding](b"".join(records)))
    where = f"record 37 at byte {sum(map(len, records[:37]))}"
    with pytest.warns(UserWarning, match=f"Skipped 1 bad record:\n.*{where}") as caught:
        dataset = open_in(mode, tmp_path, on_error=Skip(1), batch_size=11)
        assert sorted(ids(dataset)) == sorted(ids(dataset)) == [n for n in range(100) if n != 37]
    assert len(caught) == 1 and where in dataset.describe()
    assert mode == "streamed" or (len(dataset), dataset.num_records) == (9, 99)
    for on_error in ("raise", Skip(0)):
        with pytest.raises(ValueError, match=where):
            open_in(mode, tmp_path, on_error=on_error)


def with_losses(path, count, lost):
    """The damage alternates between payload and length."""
    records = frames(count)
    for turn, number in enumerate(lost):
        records[number] = flipped(records[number], 1 if turn % 2 else 20)
    path.write_bytes(b"".join(records))
    return path


WAYS_TO_SELECT = {
    "fast": {"index": True},
    "portable": {"tuning": Tuning(reader="portable")},
    "cached": {"cache": True},
    "streamed": {"index": False, "tuning": Tuning(memory_budget=50_000)},
}


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("way", WAYS_TO_SELECT)
def test_lost_records_move_no_other_across_a_split_or_slice(tmp_path, monkeypatch, way):
    monkeypatch.setattr(
        keras_dsops.catalog.shards, "EXACT_COUNT_BYTES", 1000
    )  # The last two losses lie beyond the sample.
    lost, options = [0, 150, 151, 700, 999], {"on_error": Skip(5), "batch_size": 500, **WAYS_TO_SELECT[way]}
    path = str(with_losses(tmp_path / "a", 1000, lost))
    whole = write(tmp_path / "whole", map(numbered_row, range(1000)))
    is_validation = np.isin(range(1000), ids_in(whole, validation_split=0.2, subset="validation"))
    training, validation = parsed_tfrecords(path, validation_split=0.2, subset="both", **options)
    assert ids(validation) == [n for n in range(1000) if is_validation[n] and n not in lost]
    assert sorted(ids(training)) == [n for n in range(1000) if not is_validation[n] and n not in lost]

    arguments = Arguments(shuffle=False, **options)
    [shard] = open_shards([path], indexes_for(arguments, [path]))
    for rows in (range(100), range(100, 800), range(800, 1000)):
        sliced = datasets_of(arguments, [dataclasses.replace(shard, declared_records=1000, rows=rows)])
        assert ids(sliced) == [n for n in rows if n not in lost]


@pytest.mark.parametrize(
    ("lost", "selection", "expected"),
    [
        ([3], {"split": FractionSide(0.2, "training")}, True),
        ([3], {"rows": range(50)}, True),
        ([3], {}, False),
        ([], {"split": FractionSide(0.2, "training")}, False),
        ([99], {"split": FractionSide(0.2, "training")}, False),
        ([70], {"rows": range(50)}, False),
    ],
)
def test_a_source_tells_whether_counting_lost_records_moves_any(tmp_path, lost, selection, expected):
    files = [str(with_losses(tmp_path / "a", 100, lost))]
    for indexes in ([None], indexing.find_indexes(files, True)):
        [source] = open_shards(files, indexes)
        assert dataclasses.replace(source, split_key="a", **selection).is_renumbered is expected


def test_skip_beyond_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(keras_dsops.catalog.shards, "EXACT_COUNT_BYTES", 1000)
    records = frames(3000)
    records[2000], records[2900] = BAD_RECORDS["dtype"], BAD_RECORDS["length"]
    (tmp_path / "a").write_bytes(b"".join(records))
    options = {"index": False, "batch_size": 500, "tuning": Tuning(memory_budget=200_000)}
    with pytest.warns(UserWarning, match="Skipped 2"):
        assert set(range(3000)) - set(ids(parsed_tfrecords(tmp_path, on_error=Skip(2), **options))) == {2000, 2900}
    with pytest.raises(tf.errors.OpError, match="More bad records"):
        ids(parsed_tfrecords(tmp_path, on_error=Skip(1), **options))


def test_a_wiped_stretch_counts_for_all_its_records(tmp_path):
    records = frames(100)
    records[20:60] = [bytes(len(record)) for record in records[20:60]]
    (tmp_path / "a").write_bytes(b"".join(records))
    with pytest.raises(ValueError, match="at least 40"):
        parsed_tfrecords(tmp_path, on_error=Skip(5))
    with pytest.warns(UserWarning, match="is estimated, so a split or slice of the later ones may shift"):
        parsed_tfrecords(tmp_path, on_error=Skip(50))


def test_skip_refuses_what_it_cannot_count(tmp_path):
    (tmp_path / "a").write_bytes(flipped(gzip.compress(b"".join(frames(500))), 200))
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="compressed data"):
        parsed_tfrecords(tmp_path, on_error=Skip(10**6))


def test_other_formats_are_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "zip archive", "w") as archive:
        archive.writestr("inner", b"".join(frames(3)))
    (tmp_path / "plain text").write_text("id,x\n1,2\n3,4\n5,6\n7,8\n")
    (tmp_path / "Git LFS").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "compressed twice").write_bytes(gzip.compress(gzip.compress(b"".join(frames(3)))))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"not a TFRecord file .*{path.name}"):
            parsed_tfrecords(path, on_error=Skip(100))


@pytest.mark.parametrize("claimed", [2**40, framing.MAX_RECORD_BYTES + 1, None])
def test_bombs_are_refused_in_little_memory(tmp_path, claimed):
    length = struct.pack("<Q", claimed or 0)
    start = frames(1)[0] + (length + checksums.stored_form(checksums.crc(length)) if claimed else b"")
    (tmp_path / "bomb").write_bytes(gzip.compress(start) + gzip.compress(bytes(2**24)) * 256)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limit"):
            parsed_tfrecords(tmp_path, on_error=Skip(10**9))
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


def test_an_index_knows_how_much_a_cut_lost(tmp_path):
    path = write(tmp_path / "a", map(numbered_row, range(90)))
    build_index(path, beside=True)
    path.write_bytes(path.read_bytes()[: sum(map(len, frames(50)))])
    with pytest.raises(ValueError, match="cut short"):
        parsed_tfrecords(path, index=False)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ValueError, match="at least 41"):
        parsed_tfrecords(path, on_error=Skip(1))


def test_interrupted_downloads(tmp_path):
    (tmp_path / "a.gz").touch()
    (tmp_path / "b").write_bytes(checksums.frame(example({"v": b"x" * 9000}))[:4096].ljust(30_000, b"\0"))
    assert [(fault.path[-1], fault.record) for fault in verify(tmp_path)] == [("z", 0), ("b", 0), ("b", 1)]


def one_int(payload):
    return field(3, field(1, payload))


@every_file_mode
def test_a_malformed_feature_costs_its_record_only_if_it_is_read(tmp_path, mode):
    sound, overlong = entry(b"id", one_int(b"\7")), entry(b"bad", one_int(b"\xff" * 10 + b"\1"))
    usual, unknown_field = field(1, sound + entry(b"bad", one_int(b"\1"))), field(9, b"zz")
    path = write(tmp_path / "a", [usual, usual + unknown_field, field(1, sound + overlong), usual + field(2, b"?")])
    assert [fault.record for fault in verify(path)] == [2]
    assert ids(open_in(mode, path, inputs="id")) == [7] * 4
    with pytest.raises(DataError, match=r"record 2 .*'bad' is malformed"):
        open_in(mode, path)
    with pytest.warns(UserWarning, match="Skipped 1 bad record"):
        assert ids(open_in(mode, path, on_error=Skip(1))) == [1] * 3


@pytest.mark.parametrize("index", [True, False])
def test_a_record_that_would_crash_tensorflows_parser_is_named(tmp_path, index):
    steps = field(2, entry(b"steps", field(1, field(3, field(1, b"\x01")))))
    sound, fatal = (
        field(1, entry(b"s", field(1, text))) + steps for text in (b"\n\x01a", b"\n\xff\xff\xff\xff\x0fabc")
    )
    with pytest.raises(DataError, match="record 1"):
        parsed_tfrecords(write(tmp_path / "a", [sound, fatal]), index=index)
