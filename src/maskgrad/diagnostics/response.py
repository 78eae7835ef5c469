"""`responds`: which elements of a computed tensor move with something trainable."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from maskgrad.core.masks import trainable
from maskgrad.core.running import leaf_of, leaf_tensors, node_of, upstream
from maskgrad.errors import MaskError


def responds(y: Tensor, *, limit: int = 4096) -> Tensor:
    """For each element of `y`, whether its derivative by some trainable element is not zero.

    That is judged at the current values, so a ReLU that is off does not respond. The graph, every
    `.grad` and the random state stay as they are. A derivative that cancels only up to rounding,
    like that of `(x + c).softmax(0)` by `c`, can count as a response.

    Args:
        y: A tensor whose graph has not been freed by `backward()`.
        limit: Behind an operation without a second derivative, elements take up to two backward
            passes each. More than this many of them are refused.

    >>> import torch, maskgrad as mg
    >>> x, y = torch.tensor(3.0, requires_grad=True), torch.zeros(2, 2)
    >>> y[0, 1] += x
    >>> mg.responds(y)
    tensor([[False,  True],
            [False, False]])
    """
    if not isinstance(y, Tensor) or y.is_nested or y.layout != torch.strided:
        got = f"{y.layout} tensor" if isinstance(y, Tensor) else type(y).__name__
        raise MaskError(
            f"responds: got a {got}, expected a dense tensor, such as a model's output."
        )
    if y.is_leaf and y.requires_grad:
        return trainable(y)
    found = torch.zeros(y.shape, dtype=torch.bool, device=y.device)
    sources = leaf_tensors([node_of(y)]) if y.requires_grad else []
    sources = [source for source in sources if source.requires_grad]
    if not sources or not y.numel():
        return found
    generator = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        found |= _moves_along_random_direction(y, sources, generator)
    with _without_nan([y]):
        # One pass confirms that no other element responds. If one does, bisection finds it.
        suspects = [found.logical_not().flatten().nonzero()[:, 0]]
        while suspects:
            positions = suspects.pop()
            if not len(positions) or not _any_moves(y, positions, sources, generator):
                continue
            if len(positions) == 1:
                found.view(-1)[positions] = True
            elif len(positions) <= limit:
                suspects += positions.chunk(2)
            else:
                raise MaskError(
                    f"responds: {len(positions):,} elements lie behind an operation with no second "
                    f"derivative and must be tried one by one; the limit is {limit:,}. Pass a "
                    "slice, raise limit=, or for attention run the forward pass under "
                    "torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
                )
    return found


def _moves_along_random_direction(
    y: Tensor, sources: Sequence[Tensor], generator: torch.Generator
) -> Tensor:
    """Find the elements of `y` that change along one random direction of the trainable elements.

    This is a Jacobian-vector product by double backward, so it misses what lies behind an
    operation without a second derivative.
    """
    seed = torch.zeros_like(y, requires_grad=True)
    try:
        pulled = torch.autograd.grad(y, sources, seed, create_graph=True, allow_unused=True)
        gradients = [g.to_dense() for g in pulled if g is not None and g.requires_grad]
        # The masks of frozen and pruned elements are part of these gradients' graph.
        directions = [_noise(gradient, generator) for gradient in gradients]
        with _without_nan(gradients):
            (moved,) = torch.autograd.grad(gradients, seed, directions, materialize_grads=True)
    except RuntimeError:
        return torch.zeros_like(y, dtype=torch.bool)
    return moved != 0


def _any_moves(
    y: Tensor, positions: Tensor, sources: Sequence[Tensor], generator: torch.Generator
) -> bool:
    seed = y.new_zeros(y.numel())
    seed[positions] = _noise(seed[positions], generator)
    try:
        pulled = torch.autograd.grad(
            y, sources, seed.view(y.shape), retain_graph=True, allow_unused=True
        )
    except RuntimeError as error:
        raise MaskError(
            "responds: cannot go backward from this tensor. Call it before backward() and before "
            f"the optimizer's step, and give checkpoints use_reentrant=False. Torch says: {error}"
        ) from error
    return any(gradient is not None and bool(gradient.to_dense().any()) for gradient in pulled)


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    dtype = torch.promote_types(like.dtype, torch.float32)
    return torch.randn(like.shape, generator=generator, dtype=dtype, device="cpu").to(like)


@contextmanager
def _without_nan(roots: Iterable[Tensor]) -> Iterator[None]:
    """Keep the `0 * inf` of an element that does not move from spreading to those that do."""

    def make_finite(sent: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        return tuple(g if g is None or g.is_sparse else g.nan_to_num(0, 1, -1) for g in sent)

    with ExitStack() as hooks:
        for node in upstream(map(node_of, roots)):
            if leaf_of(node) is None:
                hooks.enter_context(node.register_hook(make_finite))
        yield
