"""Which example goes to which step, rank and micro-batch."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.data.micro_batches import MicroBatcher
from launcher.data.order import Order
from launcher.data.step_sources.base import Selection
from launcher.data.step_sources.indexed import Indexed
from launcher.run.schedule import is_due, learning_rate
from launcher.spec.schema import Spec, Train

SIZES = st.lists(st.integers(1, 60), min_size=1, max_size=60)


@given(SIZES, st.integers(1, 100), st.booleans(), st.integers(0, 9))
def test_each_epoch_has_each_example_once_in_any_order_of_asking(sizes, batch, by_tokens, seed):
    train = Train(epochs=2.0, seed=seed, **{"global_batch_tokens" if by_tokens else "global_batch_size": batch})
    order = Order(sizes, train)
    steps = [order.step(number).tolist() for number in range(1, order.total_steps + 1)]
    drawn = [index for step in steps for index in step]
    assert sorted(drawn[: len(sizes)]) == sorted(drawn[len(sizes) :]) == list(range(len(sizes)))
    for step in steps:
        assert len(step) == 1 or (sum(sizes[index] for index in step) if by_tokens else len(step)) <= batch
    assert Order(sizes, train).step(len(steps)).tolist() == steps[-1]


def test_the_order_is_fixed_for_ever():
    """Checkpoints rely on it. These are the orders of the first release."""

    def steps(order):
        return [order.step(number).tolist() for number in range(1, order.total_steps + 1)]

    by_size, by_tokens = Train(global_batch_size=6, steps=2, seed=3), Train(global_batch_tokens=9, steps=4, seed=3)
    assert steps(Order([1] * 6, by_size)) == [[0, 4, 1, 5, 3, 2], [0, 2, 1, 3, 4, 5]]
    assert steps(Order([1] * 6, by_size, [(2, 1.0), (4, 1.0)])) == [[1, 3, 0, 2, 4, 0], [1, 0, 1, 5, 4, 5]]
    assert steps(Order([3, 1, 4, 1, 5, 9], by_tokens)) == [[0, 4, 1], [5], [3, 2], [0, 2, 1, 3]]


def test_part_of_an_epoch():
    assert Order([1] * 100, Train(global_batch_size=10, epochs=1.25)).total_steps == 13


def test_weights_set_each_sources_share_and_no_example_is_left_out():
    order = Order([1] * 100, Train(global_batch_size=100, steps=4), mixture=[(10, 3.0), (90, 1.0)])
    epochs = [order.step(number) for number in range(1, 5)]
    assert [int((epoch < 10).sum()) for epoch in epochs] == [75] * 4
    seen = Counter(np.concatenate(epochs).tolist())
    assert {seen[index] for index in range(10)} == {30}
    assert {seen[index] for index in range(10, 100)} == {1, 2}


@given(
    SIZES, st.lists(st.tuples(st.sampled_from([1.0, 3.0]), st.integers(1, 150)), min_size=1, max_size=5), st.booleans()
)
def test_ranks_get_equally_many_micro_batches_within_their_budgets(sizes, ranks, pads):
    batcher = MicroBatcher(np.array(sizes), *zip(*ranks, strict=True), pads)
    dealt = batcher.split()
    assert len({len(batches) for batches in dealt}) == 1
    assert sorted(index for batches in dealt for batch in batches for index in batch) == list(range(len(sizes)))
    for rank, (batches, (_, budget)) in enumerate(zip(dealt, ranks, strict=True)):
        for batch in [*batches, batcher.worst_case(rank, len(sizes))]:
            lengths = [sizes[index] for index in batch]
            assert len(batch) <= 1 or (max(lengths) * len(batch) if pads else sum(lengths)) <= budget
        assert max(sizes) in [sizes[index] for index in batcher.worst_case(rank, len(sizes))]


@pytest.mark.parametrize("speeds", [[1, 1], [1] * 8, [3, 1]])
def test_work_follows_speed_within_five_percent(speeds):
    chance = np.random.RandomState(0)
    for _ in range(30):
        sizes = np.minimum(chance.lognormal(5.3, 0.6, 8 * sum(speeds)).astype(int), 1024)
        dealt = MicroBatcher(sizes, speeds, [4096] * len(speeds), pads=False).split()
        times = [
            sum(sizes[batch].sum() for batch in batches) / speed for batches, speed in zip(dealt, speeds, strict=True)
        ]
        assert max(times) / min(times) < 1.05


def test_learning_rate():
    def rates(**keys):
        return [learning_rate(Train(lr=1.0, **keys), step, 6) for step in range(1, 7)]

    assert rates(schedule="linear", warmup="2steps") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates(schedule="constant", warmup="50%") == pytest.approx([1 / 3, 2 / 3, 1, 1, 1, 1])
    assert rates(decay_steps=3) == pytest.approx([1, 0.75, 0.25, 0, 0, 0])


def test_intervals():
    source = Indexed(Selection.of(range(6), [1] * 6), Spec(train=Train(global_batch_size=1, epochs=2)), ())
    assert [step for step in range(1, 9) if is_due("0.5epoch", step, source, 0)] == [3, 6]
    assert [step for step in range(1, 9) if is_due("33%", step, source, 0)] == [4, 8]
    waits = [("30min", 1799), ("30min", 1800), ("never", 1e9)]
    assert [is_due(interval, 1, source, seconds) for interval, seconds in waits] == [False, True, False]
