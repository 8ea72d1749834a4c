import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_dsops.records import framing
from keras_dsops.records.index import IndexBuilder
from tests.support.quick import examples
from tests.support.records import write


@settings(max_examples=examples(20))
@given(
    sizes=st.lists(st.sampled_from([0, 30, 700, 4070, 4080, 9000]), min_size=1, max_size=60),
    run_bytes=st.integers(20, 4096),
)
def test_marks_do_not_depend_on_the_size_of_the_runs_that_were_read(tmp_path_factory, sizes, run_bytes):
    path = str(write(tmp_path_factory.mktemp("data") / "a", [bytes(size) for size in sizes]))
    usual, streamed = IndexBuilder(path), IndexBuilder(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(framing, "RUN_BYTES", 4096)
        for run in framing.scan(path, 4096):
            usual.add(run)
        for run in framing.scan(path, run_bytes):
            streamed.add_smaller(run)
    assert streamed.finish(None).to_bytes() == usual.finish(None).to_bytes()
