import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_dsops.plan.mixing import MixPlan, PortionPlan
from keras_dsops.plan.window import WHOLE, BatchSpec, Share, windows_for
from tests.support.choices import assert_mixed
from tests.support.plans import bytes_read, epoch_of, files, make_blocks, make_plan, planned_batches, windows

APART = 10**6


def mixed(plans, weights, steps, number=0, start=0, share=WHOLE):
    """Record `i` of source `s` is `s * APART + i`."""
    mix, epoch = MixPlan(weights, plans[0].batch_spec, steps), epoch_of(0, number)
    if not (left := mix.steps_of(epoch, start)):
        return []
    groups = np.arange(len(plans))
    portions = [
        planned_batches(PortionPlan(mix, s, plan), plan.blocks, epoch, start, share) for s, plan in enumerate(plans)
    ]
    assert [list(map(len, each)) for each in portions] == mix.delivered_rows(left, share, groups).T.tolist()
    rows = np.concatenate([np.concatenate(each) + source * APART for source, each in enumerate(portions)])
    return rows[mix.order(left, share, groups)].reshape(len(left), -1).tolist()


@settings(max_examples=80)
@given(
    st.lists(st.tuples(files, windows, st.sampled_from([0.02, 0.3, 0.7, 1, 5]), st.booleans()), min_size=1, max_size=3),
    st.integers(3, 40),
    st.integers(1, 12),
    st.integers(0, 12),
)
def test_each_source_gives_its_share_without_replacement(sources, batch_size, steps, start):
    plans = [make_plan(make_blocks(own), batch_size, size, shuffle or None) for own, size, _, shuffle in sources]
    weights = [weight for _, _, weight, _ in sources]
    epochs = [mixed(plans, weights, steps, number) for number in range(3)]
    ids = [range(source * APART, source * APART + plan.rows) for source, plan in enumerate(plans)]
    assert_mixed(whole := list(itertools.chain(*epochs)), ids, weights)
    assert mixed(plans, weights, 3 * steps) == whole
    for own, plan in zip(ids, plans, strict=True):
        found = [id for batch in whole for id in batch if id in own]
        assert plan.batch_spec.shuffle or found == list(itertools.islice(itertools.cycle(own), len(found)))
    for share in (Share(0, 1, 3), Share(1, 3, 3)):
        expected = [[batch[row] for row in share.rows(batch_size)] for batch in epochs[2][start:]]
        assert mixed(plans, weights, steps, 2, start, share) == expected


@pytest.mark.parametrize("weights, batch_size", [([7, 3], 16), ([5, 3, 2], 64), ([0.99, 0.01], 32)])
def test_every_replica_gets_each_source(weights, batch_size):
    mix = MixPlan(weights, BatchSpec(batch_size), 2000)
    for replica in range(4):
        sizes = np.array([pattern.sizes for pattern in mix.patterns(range(2000), Share(replica, replica + 1, 4))])
        np.testing.assert_allclose(sizes.mean(0), mix.weights * batch_size / 4, rtol=0.3)
        assert (sizes[:, mix.weights * batch_size >= 4] > 0).all()


def test_a_pass_reads_its_files_once_forwards_and_a_worker_its_share():
    plain, compressed = (make_blocks([([50] * 500, kind)] * 4) for kind in (False, True))
    mix = MixPlan([7, 3], BatchSpec(256), 558)  # One pass over the first source.
    portion = PortionPlan(mix, 0, make_plan(plain, 256, 60_000_000))
    assert bytes_read(portion, plain, epoch_of(0, 0)) < 1.01
    assert bytes_read(portion, plain, epoch_of(0, 0), Share(0, 1, 2)) < 0.55
    reached = np.zeros(4, int)
    for window in windows_for(PortionPlan(mix, 0, make_plan(compressed, 256, 60_000_000)), epoch_of(0, 0), 0):
        for file in range(4):
            own = window.blocks[compressed.file[window.blocks] == file]
            assert own.min() >= reached[file]
            reached[file] = own.max()


def test_a_short_epoch_is_shuffled_as_well_as_a_long_one():
    plan = make_plan(make_blocks([([50] * 2000, False)]), 64, 60_000_000)
    assert len({id // 50 for batch in mixed([plan, plan], [1, 1], 2, number=9) for id in batch}) > 100


def test_orders_are_pinned_because_checkpoints_rely_on_them():
    plans = [make_plan(make_blocks([([5] * 40, False), ([4] * count, True)]), 8, 500_000) for count in (30, 3)]
    assert mixed(plans, [0.7, 0.3], 50, number=3)[20][:6] == [84, 9, 1000025, 305, 182, 294]
