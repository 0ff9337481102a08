from dataclasses import replace

import pytest

from ggufkit import Options
from ggufkit.container.types import TYPES
from ggufkit.presets import DriveLayout
from ggufkit.rewrite.table import DEFAULT_HOT_BYTES, TableDecision, TableForm
from ggufkit.units import GIB

Q8 = TYPES["Q8_0"]
CLUSTER = {"cluster_ngrams": True}
STOCK = TableDecision(Options(**CLUSTER), width=160, rows=100_000, stored_types=(Q8, Q8))
OLD = STOCK.paging(profiled_rows=9000, hot_bytes=500_000)
CLUSTERED = replace(STOCK, old=OLD)


def decide(table, **options):
    return replace(table, options=Options(**options))


@pytest.mark.parametrize(
    ("options", "table", "form", "reorder"),
    [
        ({}, STOCK, TableForm.KEPT, False),
        ({"table_type": "int4"}, STOCK, TableForm.TENSOR, False),
        ({"table_type": "iq3"}, STOCK, TableForm.PAGED, False),
        (CLUSTER, STOCK, TableForm.PAGED, True),
        ({"table_type": "drop"}, STOCK, TableForm.PAGED, True),
        ({}, CLUSTERED, TableForm.KEPT, False),
        ({"table_type": "int4"}, CLUSTERED, TableForm.PAGED, False),
        ({"table_only": True}, CLUSTERED, TableForm.TENSOR, False),
        (CLUSTER, CLUSTERED, TableForm.PAGED, False),
        (CLUSTER, replace(CLUSTERED, has_new_counts=True), TableForm.PAGED, True),
    ],
)
def test_a_table_is_paged_for_an_order_or_a_type_that_does_not_fit(options, table, form, reorder):
    decision = decide(table, **options)
    assert (decision.form, decision.reorder) == (form, reorder)


def test_the_hot_size_is_the_users_or_the_machines_or_the_old_one_or_the_default():
    def size(table, **options):
        return decide(table, **CLUSTER, **options).hot_bytes

    assert (size(CLUSTERED, ram_gib=8, hot_gib=7), size(CLUSTERED, ram_gib=8)) == (7 * GIB, None)
    assert (size(CLUSTERED), size(STOCK)) == (OLD.hot_size(OLD.hot_rows), DEFAULT_HOT_BYTES)
    mixed = replace(OLD, cold_type=TYPES["IQ3_S"])  # It has fewer cold pages, so fewer checksums.
    assert size(replace(STOCK, old=mixed), ram_gib=8) == mixed.hot_size(OLD.hot_rows)


def test_a_layout_sizes_only_pages_that_are_made_anew():
    table = replace(CLUSTERED, layout=DriveLayout("big", page_size=65536))
    assert decide(table, ram_gib=8).page_size == 4096
    assert decide(replace(table, has_new_counts=True), ram_gib=8, **CLUSTER).page_size == 65536
