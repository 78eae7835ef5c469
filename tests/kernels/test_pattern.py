import copy
import gc
import pickle
import weakref

import pytest
import torch

from maskgrad import MaskError
from maskgrad.kernels import Pattern, linear, lookup, use_backend
from maskgrad.kernels.compressed import compress

BAD_POSITIONS = {
    "runs from 0 to 6": torch.tensor([0, 2, 6]),
    "runs from -1 to 3": torch.tensor([-1, 2, 3]),
    "not sorted": torch.tensor([3, 2**40, 4]),
    "repeats": torch.tensor([1, 1, 2]),
    "dtype torch.float32": torch.tensor([0.0, 1.0, 2.0]),
    r"shape \(1, 3\)": torch.tensor([[0, 1, 2]]),
}


@pytest.mark.parametrize("message", BAD_POSITIONS)
def test_bad_positions_never_reach_a_kernel(message):
    with pytest.raises(MaskError, match=message):
        Pattern(BAD_POSITIONS[message], (2, 3))
    with pytest.raises(MaskError, match=message):
        torch.ops.maskgrad.linear(
            torch.ones(1, 3), torch.ones(3), None, BAD_POSITIONS[message], 2, 3
        )


@pytest.mark.parametrize("shape", [(-1, 3), (2**32, 2**31)])
def test_impossible_shapes_are_refused(shape):
    with pytest.raises(MaskError, match="cannot have shape"):
        Pattern(torch.tensor([0]), shape)


def test_pattern_does_not_share_the_caller_s_tensor():
    positions = torch.tensor([0, 4])
    pattern = Pattern(positions, (2, 3))
    positions += 1
    assert pattern.positions.tolist() == [0, 4]


@pytest.mark.usefixtures("backend")
def test_an_edit_in_place_is_checked_and_takes_effect():
    pattern, x, values = Pattern(torch.tensor([0]), (2, 3)), torch.arange(1.0, 4), torch.ones(1)
    assert linear(x, values, pattern).tolist() == [1, 0]
    pattern.positions[0] = 5
    assert linear(x, values, pattern).tolist() == [0, 3]
    pattern.positions[0] = 10**9
    with pytest.raises(MaskError, match="runs from"):
        linear(x, values, pattern)
    with pytest.raises(MaskError, match="runs from"):
        lookup(torch.tensor([0]), values, pattern)
    with pytest.raises(MaskError, match="runs from"):
        pickle.loads(pickle.dumps(pattern))


def test_an_edit_that_torch_cannot_see_is_harmless():
    pattern, x, values = Pattern(torch.tensor([0]), (2, 3)), torch.arange(1.0, 4), torch.ones(1)
    linear(x, values, pattern)
    pattern.positions.numpy()[0] = 10**9
    assert linear(x.expand(40, 3), values, pattern)[0].tolist() == [1, 0]


def test_an_edit_between_forward_and_backward_raises():
    pattern = Pattern(torch.tensor([0]), (2, 3))
    y = linear(torch.ones(3), torch.ones(1, requires_grad=True), pattern)
    pattern.positions[0] = 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.usefixtures("backend")
def test_a_pattern_from_inference_mode_can_train():
    with torch.inference_mode():
        pattern = copy.deepcopy(Pattern(torch.tensor([1]), (4, 4)))
        linear(torch.ones(3, 4), torch.ones(1), pattern)
    values = torch.ones(1, requires_grad=True)
    linear(torch.ones(3, 4), values, pattern).sum().backward()
    assert values.grad.tolist() == [3]


def test_index_arrays_are_built_once_and_die_with_the_pattern():
    pattern, cpu = Pattern(torch.tensor([1]), (2, 3)), torch.device("cpu")
    matrix = weakref.ref(compress(pattern.positions, 2, 3, cpu))
    assert compress(pattern.positions.detach(), 2, 3, cpu) is matrix()
    del pattern
    gc.collect()
    assert matrix() is None


def test_columns_beyond_int32_get_wide_indices():
    matrix = compress(torch.tensor([2**33 + 2**32]), 2, 2**33, torch.device("cpu"))
    assert (matrix.starts.tolist(), matrix.entry_columns.tolist()) == ([0, 0, 1], [2**32])


def test_an_unknown_back_end_is_refused():
    with pytest.raises(MaskError, match="'cuda' is unknown"), use_backend("cuda"):
        pass
