import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from ggufkit.container.types import F32
from ggufkit.quant.budget import Knapsack, PricedType

prices = st.lists(
    st.builds(PricedType, st.integers(1, 3000), st.integers(0, 999), st.just(F32)),
    min_size=1,
    max_size=4,
)
choices = st.lists(prices, min_size=1, max_size=5).map(
    lambda each: dict(zip("abcde", each, strict=False))
)


def totals(taken):
    return sum(price.size for price in taken), sum(price.loss for price in taken)


@settings(max_examples=60)
@given(choices)
def test_the_room_is_kept_and_more_of_it_never_loses_more(options):
    knapsack, before = Knapsack(options), float("inf")
    for room in range(knapsack.least, knapsack.most + 60, 29):
        taken = knapsack.best(room)
        size, loss = totals(taken.values())
        assert (
            all(taken[name] in options[name] for name in options)
            and size <= room
            and loss <= before
        )
        before = loss
    assert before == sum(min(price.loss for price in each) for each in options.values())


@given(choices, st.floats(0, 1))
def test_no_choice_that_is_smaller_by_one_tensor_loses_less(options, share):
    knapsack = Knapsack(options)
    room = knapsack.least + int(share * (knapsack.most - knapsack.least))
    step = max(max(each).size - min(each).size for each in options.values())
    rivals = [
        loss
        for size, loss in map(totals, itertools.product(*options.values()))
        if size <= room - step
    ]
    assert totals(knapsack.best(room).values())[1] <= min(rivals, default=float("inf"))


def test_room_that_is_too_small_for_the_best_step_goes_to_others():
    options = {"big": [PricedType(0, 100, F32), PricedType(1000, 0, F32)]}
    options |= {
        name: [PricedType(0, 9, F32), PricedType(400, 9 - gain, F32)]
        for name, gain in zip("abc", (1, 3, 2), strict=True)
    }
    assert [name for name, price in Knapsack(options).best(999).items() if price.size] == ["b", "c"]
