import collections
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_dsops import threads
from keras_dsops.plan import sampling
from keras_dsops.plan.sampling import PERIOD, Quotas, Sample
from keras_dsops.plan.window import Share
from tests.support.choices import assert_at_rates, balanced_rates
from tests.support.plans import bytes_read, epoch_of, files, make_blocks, make_plan, planned_batches, windows


def at_rates(rates):
    return Sample.at_rates(np.array_split(np.array(rates, float), min(len(rates), 3)), len(rates))


def batches(plan, number=0, seed=0, **options):
    return planned_batches(plan, plan.blocks, epoch_of(seed, number), **options)


def rows(plan, number=0, seed=0):
    return list(itertools.chain(*batches(plan, number, seed)))


@given(
    st.lists(st.floats(0, 50) | st.sampled_from([0.0, 1.0, 0.95]), min_size=1, max_size=9), st.integers(0, 3 * PERIOD)
)
def test_quotas_have_a_fixed_sum_and_their_means(means, turn):
    quotas = Quotas(means := np.array(means))
    turns = quotas.at(np.arange(3 * PERIOD))
    assert (turns.sum(1) == quotas.total).all() and abs(quotas.total - means.sum()) <= 1
    assert (np.floor(means) <= turns).all() and (turns <= np.ceil(means)).all()
    assert (quotas.before(turn) == turns[:turn].sum(0)).all()
    assert np.abs(turns.mean(0) - means).sum() <= abs(quotas.total - means.sum()) + len(means) / PERIOD + 1e-9


@settings(max_examples=80)
@given(files, st.integers(1, 40), windows, st.none() | st.integers(0, 99), st.integers(0, 9), st.data())
def test_each_record_comes_at_its_rate(files, batch_size, window_bytes, seed, start, data):
    blocks = make_blocks(files)
    choices = data.draw(st.lists(st.sampled_from([0, 0.1, 0.5, 0.9, 1, 2.5, 7]), min_size=1, max_size=4))
    run = data.draw(st.sampled_from([1, 25]))
    rates = [1, *(choices[number // run % len(choices)] for number in range(blocks.records.sum() - 1))]
    plan = make_plan(blocks, batch_size, window_bytes, seed, sample=at_rates(rates))
    assert_at_rates(epochs := [rows(plan, number, seed) for number in range(4)], dict(enumerate(rates)))
    assert seed is not None or epochs[0] == sorted(epochs[0])
    whole = batches(plan, 3, seed)
    assert len(whole) == plan.steps and all(len(batch) == batch_size for batch in whole[:-1])
    assert batches(plan, 3, seed, start=start) == whole[start:]


def test_rates_that_all_differ_are_met_on_average():
    rates = np.random.default_rng(0).exponential(0.5, 300)
    plan = make_plan(make_blocks([([10] * 30, False)]), 32, 10**9, sample=at_rates(rates))
    counts = np.array([np.bincount(rows(plan, number), minlength=300) for number in range(200)])
    assert np.abs(counts.mean(0) - rates).max() < 0.03 and len(set(counts.sum(1))) == 1


def test_a_tenth_is_new_each_epoch_differs_by_seed_and_follows_no_period():
    plan = make_plan(make_blocks([([100] * 100, False)]), 32, 10**9, sample=at_rates([np.float32(0.1)] * 10_000))
    tenths = [rows(plan, number) for number in range(10)]
    assert sorted(itertools.chain(*tenths)) == list(range(10_000)) and {len(tenth) for tenth in tenths} == {1000}
    assert all(50 < len(set(tenths[0]) & set(rows(plan, seed=seed))) < 200 for seed in (1, 2, 3))
    assert all(np.bincount(np.array(tenths[0]) % period).min() > 500 / period for period in (2, 3, 10, 16))


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_repeats_are_spread_and_balanced_batches_even(is_compressed, is_sorted):
    blocks = make_blocks([([40] * 100, is_compressed)] * 20)
    classes = np.repeat(np.arange(3, dtype=np.uint16), [72_000, 4000, 4000])
    classes = classes if is_sorted else np.random.default_rng(0).permutation(classes)
    plan = make_plan(blocks, 240, blocks.size.sum() // 10, sample=Sample.balanced(classes))
    order = np.array(rows(plan))
    assert_at_rates([order.tolist()], balanced_rates(dict(enumerate(classes.tolist()))))
    shares = np.array([np.bincount(classes[part], minlength=3) / len(part) for part in np.array_split(order, 40)])
    assert np.abs(shares - 1 / 3).max() < 0.06
    tenths = collections.defaultdict(set)
    for place in np.flatnonzero(classes[order] > 0):
        tenths[order[place]].add(place * 10 // len(order))
    assert min(map(len, tenths.values())) >= 4
    # Rare records that lie in every block make all of them be read again.
    assert bytes_read(plan, blocks, epoch_of(0, 0)) <= (2 if is_sorted else 8.1)


def test_blocks_with_no_row_are_not_read_and_a_worker_reads_its_share():
    blocks = make_blocks([([50] * 1000, False)])
    plan = make_plan(blocks, 64, 30_000_000, sample=at_rates([0] * 25_000 + [0.5] * 25_000))
    assert 0.5 <= bytes_read(plan, blocks, epoch_of(0, 0)) < 0.51
    assert bytes_read(plan, blocks, epoch_of(0, 0), Share(0, 1, 2)) < 0.27


def test_orders_are_pinned_because_checkpoints_rely_on_them():
    blocks = make_blocks([([5] * 40, False), ([4] * 30, True)])
    plan = make_plan(blocks, 8, 500_000, sample=at_rates([0.3, 1, 0, 4.5] * 80))
    assert batches(plan, 5)[20][:6] == [35, 241, 243, 163, 109, 151]


def test_threads_change_no_epoch(monkeypatch):
    blocks, rates = make_blocks([([7] * 30, False), ([5] * 9, False)]), np.resize([0.3, 2.5, 0, 0.3, 1.7], 255)
    alone = [rows(make_plan(blocks, 8, 300_000, sample=at_rates(rates)), number) for number in range(3)]
    monkeypatch.setattr(threads, "cores", lambda: 7)
    monkeypatch.setattr(sampling, "_RECORDS_A_THREAD", 1)
    assert [rows(make_plan(blocks, 8, 300_000, sample=at_rates(rates)), number) for number in range(3)] == alone
