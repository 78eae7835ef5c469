import pytest
import torch
from torch import nn

import maskgrad as mg


@pytest.mark.parametrize("shape", [(), 5, (2, 3, 4)])
@pytest.mark.parametrize("shares_mask", [False, True])
def test_trains_like_a_table_masked_by_hand(shape, shares_mask):
    row = (shape,) if isinstance(shape, int) else shape
    keep = torch.rand(row if shares_mask else (7, *row)) < 0.5
    table = mg.SparseEmbedding(7, shape, keep=keep)
    twin = nn.Parameter(table.to_dense())
    assert twin.ne(0).equal(keep.expand(7, *row))
    optimizer = torch.optim.AdamW([table.values, twin], lr=0.1)
    for ids in [*torch.randint(7, (3, 2, 4)), torch.tensor(3)]:
        rows, twin_rows = table(ids), (twin * keep)[ids]
        torch.testing.assert_close(rows, twin_rows)
        optimizer.zero_grad()
        (rows.sin().sum() + twin_rows.sin().sum()).backward()
        optimizer.step()
    torch.testing.assert_close(table.to_dense(), twin.detach())


def test_nothing_of_dense_size_is_allocated():
    for keep in (mg.at[:, 5, 7], torch.arange(10**6).view(1000, 1000) == 5007):
        table = mg.SparseEmbedding(100_000, (1000, 1000), keep=keep)
        assert table(torch.tensor([99_999]))[0, 5, 7] == table.values[-1]


def test_from_dense_keeps_the_padding_row_and_masks():
    embedding = mg.prune(nn.Embedding(4, 2, padding_idx=1), mg.at[3])
    table = mg.SparseEmbedding.from_dense(embedding)
    assert table.to_dense().equal(embedding.weight)
    assert mg.trainable(table.values).tolist() == [True, True, False, False, True, True]


def test_from_dense_of_a_plain_tensor_trains():
    dense = torch.randn(4, 2, 3, dtype=torch.float64)
    table = mg.SparseEmbedding.from_dense(dense, keep=lambda w: w > 0)
    assert table.to_dense().equal(dense.relu()) and table.values.requires_grad


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mg.SparseEmbedding(3, (2, -1), True), r"shape\[1\]: got -1"),
        (lambda: mg.SparseEmbedding(3, 2, torch.ones(5)), "keep: got a mask of shape"),
        (lambda: mg.SparseEmbedding(3, 2, True, dtype=torch.int64), "dtype: got torch.int64"),
        (lambda: mg.SparseEmbedding.from_dense(nn.Embedding(3, 2, max_norm=1)), "max_norm"),
        (lambda: mg.SparseEmbedding.from_dense(nn.Linear(3, 2)), "table: got"),
    ],
)
def test_refuses_bad_arguments(build, message):
    with pytest.raises(mg.MaskError, match=message):
        build()
