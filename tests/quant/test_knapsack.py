import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from ggufkit.container.types import F32
from ggufkit.quant.budget import Knapsack, PricedType

offers = st.lists(
    st.builds(PricedType, st.integers(1, 3000), st.integers(0, 999), st.just(F32)),
    min_size=1,
    max_size=4,
)
menus = st.lists(offers, min_size=1, max_size=5).map(
    lambda each: dict(zip("abcde", each, strict=False))
)


def totals(taken):
    return sum(offer.size for offer in taken), sum(offer.loss for offer in taken)


@settings(max_examples=60)
@given(menus)
def test_the_room_is_kept_and_more_of_it_never_loses_more(menu):
    knapsack, before = Knapsack(menu), float("inf")
    for room in range(knapsack.least, knapsack.most + 60, 29):
        taken = knapsack.best(room)
        size, loss = totals(taken.values())
        assert all(taken[name] in menu[name] for name in menu) and size <= room and loss <= before
        before = loss
    assert before == sum(min(offer.loss for offer in each) for each in menu.values())


@given(menus, st.floats(0, 1))
def test_no_choice_that_is_smaller_by_one_tensor_loses_less(menu, share):
    knapsack = Knapsack(menu)
    room = knapsack.least + int(share * (knapsack.most - knapsack.least))
    step = max(max(each).size - min(each).size for each in menu.values())
    rivals = [
        loss for size, loss in map(totals, itertools.product(*menu.values())) if size <= room - step
    ]
    assert totals(knapsack.best(room).values())[1] <= min(rivals, default=float("inf"))


def test_room_that_is_too_small_for_the_best_step_goes_to_others():
    menu = {"big": [PricedType(0, 100, F32), PricedType(1000, 0, F32)]}
    menu |= {
        name: [PricedType(0, 9, F32), PricedType(400, 9 - gain, F32)]
        for name, gain in zip("abc", (1, 3, 2), strict=True)
    }
    assert [name for name, offer in Knapsack(menu).best(999).items() if offer.size] == ["b", "c"]
