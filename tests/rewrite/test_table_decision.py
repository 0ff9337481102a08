from dataclasses import replace

import pytest

from ggufkit.container.types import TYPES
from ggufkit.rewrite.request import TableRequest
from ggufkit.rewrite.table.decision import DEFAULT_HOT_BYTES, Form, Situation, decide
from ggufkit.store.presets import Layout

Q8 = TYPES["Q8_0"]
STOCK = Situation(width=160, rows=100_000, types=(Q8, Q8))
OLD = decide(TableRequest(cluster=True), STOCK).paging(profiled_rows=9000, hot_bytes=500_000)
CLUSTERED = replace(STOCK, old=OLD)


@pytest.mark.parametrize(
    ("asked", "now", "form", "reorder"),
    [
        ({}, STOCK, Form.KEPT, False),
        ({"type": "int4"}, STOCK, Form.STOCK, False),
        ({"type": "iq3"}, STOCK, Form.PAGED, False),
        ({"cluster": True}, STOCK, Form.PAGED, True),
        ({"drop": True}, STOCK, Form.PAGED, True),
        ({}, CLUSTERED, Form.KEPT, False),
        ({"type": "int4"}, CLUSTERED, Form.PAGED, False),
        ({"alone": True}, CLUSTERED, Form.STOCK, False),
        ({"cluster": True}, CLUSTERED, Form.PAGED, False),
        ({"cluster": True}, replace(CLUSTERED, counted=True), Form.PAGED, True),
    ],
)
def test_a_table_is_paged_for_an_order_or_for_a_type_that_does_not_fit(asked, now, form, reorder):
    decision = decide(TableRequest(**asked), now)
    assert (decision.form, decision.reorder) == (form, reorder)


def test_the_hot_size_is_the_users_or_the_machines_or_the_old_one_or_the_default():
    def size(now, **asked):
        return decide(TableRequest(cluster=True, **asked), now).hot_bytes

    machine = replace(CLUSTERED, for_machine=True)
    assert (size(machine, hot_bytes=7), size(machine)) == (7, None)
    assert (size(CLUSTERED), size(STOCK)) == (OLD.hot_size(OLD.hot_rows), DEFAULT_HOT_BYTES)
    mixed = replace(OLD, cold_type=TYPES["IQ3_S"])  # with fewer cold pages, so fewer checksums
    assert size(replace(machine, old=mixed)) == mixed.hot_size(OLD.hot_rows)


def test_a_layout_sizes_only_pages_that_are_made_anew():
    now = replace(CLUSTERED, layout=Layout("big", page_size=65536), for_machine=True)
    assert decide(TableRequest(), now).page_size == 4096
    assert decide(TableRequest(cluster=True), replace(now, counted=True)).page_size == 65536
