"""Draw docs/reads.svg, as `report` does: python -m scripts.draw_reads

It is for the real geometry, clustered by the benchmarks' corpus, on held-out prose.

The stock line takes resident pages to be no hotter than the others.
"""

from benchmarks.common import full_profile, held_out_texts, hollow_model
from ggufkit import Options, plan_repack
from ggufkit.container.header import Header
from ggufkit.container.model import Model
from ggufkit.plan.memory import paged_table_demand
from ggufkit.reports import charts
from ggufkit.table.model import stored_curve
from oracles import REPOSITORY

if __name__ == "__main__":
    options = Options(
        cluster_ngrams=True, profile=full_profile(), text=held_out_texts()["prose"], hot_gib=4
    )
    pager, trunk = plan_repack(hollow_model(), "unwritten.gguf", options).tasks
    curve = stored_curve(Model((Header(trunk.path, 3, trunk.metadata, (), 0, 0),)))
    table = paged_table_demand(pager.output.paging, 16, curve)
    stock = (0, table.size - table.least), (curve.stock, 0)
    chart = charts.reads_against_ram(stock, (table.resident, table.reads), "clustered", None)
    (REPOSITORY / "docs" / "reads.svg").write_bytes(chart)
