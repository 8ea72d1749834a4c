import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from keras_dsops.records import checksums, framing
from keras_dsops.records.index import IndexBuilder
from tests.support.records import write

SPACING = 512  # That of small files.


@settings(max_examples=40)
@given(sizes=st.lists(st.sampled_from([0, 30, 496, 700, 4070, 4080]), min_size=1, max_size=30))
def test_marks_lie_at_the_spacing_within_each_run_and_at_its_end(tmp_path_factory, sizes):
    path = write(tmp_path_factory.mktemp("data") / "a", [bytes(size) for size in sizes])
    builder, data, expected = IndexBuilder(str(path)), path.read_bytes(), [(0, 0, 0)]
    for run in framing.scan(str(path), 4096):
        builder.add(run)
        bounds = itertools.pairwise([0, *itertools.accumulate(size + 16 for size in run.lengths.tolist())])
        for count, (start, end) in enumerate(bounds, run.first + 1):
            if start // SPACING < end // SPACING or end == len(run.data):
                expected.append((count, run.offset + end, checksums.crc(data[: run.offset + end])))
    index = builder.finish(None)
    assert index.marks.tolist() == expected and index.lengths.tolist() == sizes
