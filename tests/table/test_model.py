"""Code outside the table's package sees the same tensors in a standard and in a paged model."""

import math

from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.table import model as logical


def test_a_standard_model_is_seen_as_it_is_stored(toy):
    model = open_model(toy)
    assert logical.format_of(model) == "standard"
    assert logical.logical_tensors(model) == model.tensors
    assert logical.stored_tensors(model) == list(model.tensors.values())
    assert logical.unpaged_table(model) == model.tensors[TABLE]
    assert (logical.paging_of(model), logical.files_of(model)) == (None, [toy])
    assert [t.name for t in logical.without_hashed_table(model)] == ["blk.0.first.weight", "last"]


def test_a_paged_table_has_its_true_shape_and_the_size_of_its_files(toy, paged):
    stock, model = open_model(toy).tensors[TABLE], open_model(paged)
    assert logical.format_of(model) == "paged" and logical.unpaged_table(model) is None
    sizes = [path.stat().st_size for path in logical.files_of(model)[-2:]]
    table = logical.logical_tensors(model)[TABLE]
    assert (table.shape, table.type, table.nbytes) == (stock.shape, stock.type, sum(sizes))
    hot_and_cold = [tensor for tensor in logical.stored_tensors(model) if tensor.name == TABLE]
    assert [part.nbytes for part in hot_and_cold] == sizes
    assert sum(math.prod(part.shape) for part in hot_and_cold) == math.prod(stock.shape)
