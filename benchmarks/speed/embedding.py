"""SparseEmbedding against a dense table times a mask."""

import torch

import maskgrad as mg
from benchmarks.timing import median_seconds
from maskgrad.kernels.formats.compressed import compressed_rows

ROWS, SHAPE, LIVE, BATCH = 155, (1, 75, 95, 65), 40, 4


def measure():
    """The speed-up of an AdamW step, and the bytes of parameters, pattern and optimizer state."""
    columns = torch.Size(SHAPE).numel()
    mask = torch.zeros(ROWS, columns, dtype=torch.bool)
    for row in mask:
        row[torch.randperm(columns)[:LIVE]] = True
    mask = mask.view(ROWS, *SHAPE)
    table = mg.SparseEmbedding(ROWS, SHAPE, keep=mask)
    embed = torch.nn.Parameter(table.to_dense())
    ids, grad = torch.randint(ROWS, (BATCH,)), torch.randn(BATCH, *SHAPE)
    optimizers = {"sparse": torch.optim.AdamW([table.values]), "dense": torch.optim.AdamW([embed])}

    def step(name):
        optimizers[name].zero_grad()
        rows = table(ids) if name == "sparse" else (embed * mask)[ids]
        rows.backward(grad)
        optimizers[name].step()

    steps = {name: lambda name=name: step(name) for name in optimizers}
    seconds = median_seconds(steps, seconds=0, min_rounds=7, warm_up=1)
    torch.testing.assert_close(table.values, embed[mask])
    return seconds["dense"] / seconds["sparse"], _bytes(table, optimizers["sparse"])


def _bytes(table, optimizer):
    index = compressed_rows(table.pattern.data, *table.pattern.shape, table.values.device)
    tensors = [table.values, table.values.grad, *optimizer.state[table.values].values()]
    tensors += [table.pattern.data, *filter(torch.is_tensor, vars(index).values())]
    return sum(tensor.nbytes for tensor in tensors)
