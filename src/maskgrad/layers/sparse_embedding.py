"""A look-up table whose rows are mostly zero."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from maskgrad import kernels
from maskgrad.core.computed import traced_as_leaf
from maskgrad.core.selection import gather
from maskgrad.errors import MaskError
from maskgrad.layers.conversion import copy_bounds, kept_pattern, read_weight, write_weight
from maskgrad.layers.patterns import checked_shape, make_pattern
from maskgrad.layers.sparse_layer import SparseLayer


class SparseEmbedding(SparseLayer):
    """A table of rows of any shape that stores only the kept elements; the others read as zero.

    Args:
        num_embeddings: The number of rows.
        shape: The shape of one row; an int for vectors.
        keep: A selection over `(num_embeddings, *shape)`, or a sparse matrix of that shape. A mask
            of one row's shape serves all rows.

    Attributes:
        values: The kept elements in row-major order, drawn from the standard normal.

    >>> import torch, maskgrad as mg
    >>> table = mg.SparseEmbedding(100, (3, 3), keep=torch.eye(3))
    >>> table.values.shape, table(torch.tensor([7, 7, 42, 0])).shape
    (torch.Size([300]), torch.Size([4, 3, 3]))
    """

    def __init__(
        self,
        num_embeddings: int,
        shape: int | Sequence[int],
        keep: object,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        named_sizes = {f"shape[{axis}]": size for axis, size in enumerate(sizes)}
        dense_shape = checked_shape(num_embeddings=num_embeddings, **named_sizes)
        super().__init__(dense_shape, make_pattern(keep, dense_shape, "keep"), device, dtype)
        self.num_embeddings, self.shape = dense_shape[0], dense_shape[1:]
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.values)

    def forward(self, ids: Tensor) -> Tensor:
        if isinstance(ids, torch.fx.Proxy):
            return traced_as_leaf(self, [ids], {})
        self._check_replicas()
        rows = kernels.lookup(ids, self.values, self.pattern)
        return rows.view((*ids.shape, *self.shape))

    @classmethod
    def from_dense(cls, table: Tensor | nn.Embedding, keep: object = True) -> "SparseEmbedding":
        """A copy of the elements of `table` that `keep` selects and that are not pruned.

        Frozen elements stay frozen, and so does an embedding's `padding_idx` row.
        """
        if not (isinstance(table, nn.Embedding) or (isinstance(table, Tensor) and table.dim())):
            raise MaskError(
                f"table: got {table!r}, expected a torch.nn.Embedding or a tensor of rows."
            )
        if getattr(table, "max_norm", None) or getattr(table, "scale_grad_by_freq", False):
            raise MaskError(
                "table: uses max_norm or scale_grad_by_freq, which a SparseEmbedding lacks. Pass "
                "table.weight to convert it without them."
            )
        weight, state = read_weight(table, "weight")
        frozen = state.frozen
        if (padding := getattr(table, "padding_idx", None)) is not None:
            frozen = frozen.index_fill(0, torch.tensor(padding, device=frozen.device), True)
        # A plain tensor holds initial values, and does not mean a frozen table.
        is_plain = isinstance(table, Tensor) and not isinstance(table, nn.Parameter)
        state = replace(state, frozen=frozen, requires_grad=state.requires_grad or is_plain)
        pattern = kept_pattern(weight, state, keep)
        layer = cls(len(weight), weight.shape[1:], pattern, device="meta", dtype=weight.dtype)
        write_weight(layer, "values", weight, state, partial(gather, positions=pattern.positions))
        copy_bounds(table, layer)
        return layer.train(getattr(table, "training", True))

    def to_dense(self) -> Tensor:
        """The whole table as a new tensor of shape `(num_embeddings, *shape)`."""
        return self._storage.to_dense(read_weight(self, "values")[0])

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.shape}, values={len(self.pattern)}"
