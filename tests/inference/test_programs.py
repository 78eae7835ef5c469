"""Steps are merged only where that cannot change a result."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskgrad as mg
from maskgrad.inference import fuse
from tests.inference.helpers import Net, check, fuse_and_check, operations, prepare

STORED = []


def images(*shape):
    return torch.randn(shape or (1, 4, 8, 8))


def residual_block(m, x):
    y = m.norm(m.a(x))
    y += m.b(x)
    return F.dropout(y, training=m.training).relu_()


def used_twice(m, x):
    y = m.a(x)
    return m.norm(y).relu() + y


def input_written_before_the_sum(m, x):
    y = m.a(x)
    return y + x.mul_(2)


def sum_into_the_residual(m, x):
    x += m.a(x)
    return x.relu()


def written_through_a_view(m, x):
    y = m.a(x)
    y[:, :2].mul_(3)
    return y.relu()


def written_by_assignment(m, x):
    y = m.a(x)
    y[:, 0] = 1
    return y.relu()


def written_through_data(m, x):
    y = m.a(x)
    y.data.mul_(3)
    return y.relu()


def written_through_numpy(m, x):
    y = m.a(x)
    y.numpy()[:] *= 3
    return y.relu()


def copied_only_if_not_contiguous(m, x):
    y = x.contiguous().add_(1)
    return m.a(x) + y


def counts_its_calls(m, x):
    m.calls += 1
    return m.a(x).relu() * m.calls


def counts_in_an_object(m, x):
    m.config.calls += 1
    return m.a(x).relu() * m.config.calls


def appends_to_a_list(m, x):
    m.log.append(0)
    return m.a(x).relu() * len(m.log)


def adds_to_a_buffer(m, x):
    return m.a(x).relu() * m.total.add_(1)


def moves_its_statistics(m, x):
    m.norm.running_mean.data.add_(1)
    return m.norm(m.a(x))


def sets_a_layer_s_padding(m, x):
    m.a.padding = (len(x), len(x))
    return m.a(x).relu()


def catches_an_error(m, x):
    y = m.a(x)
    try:
        return y.view(4, 64).relu()
    except RuntimeError:
        return y.tanh()


def reads_a_squeezed_rank(m, x):
    y = m.a(x).squeeze(0)
    return y.relu() if y.dim() == 3 else y.tanh()


FORWARDS = [
    *(residual_block, used_twice, input_written_before_the_sum, sum_into_the_residual),
    *(written_through_a_view, written_by_assignment, written_through_data, written_through_numpy),
    *(copied_only_if_not_contiguous, counts_its_calls, appends_to_a_list, adds_to_a_buffer),
    *(counts_in_an_object, sets_a_layer_s_padding, moves_its_statistics, reads_a_squeezed_rank),
    lambda m, x: m.a(x).relu() if x.mean() > 0.5 else m.b(x).tanh(),
    lambda m, x: m.a(x).relu() if len(x) == 1 else m.b(x),
    lambda m, x: m.a(x).relu() / x.shape[-1],
    lambda m, x: m.a(x).relu() * x.max().item(),
    lambda m, x: sum(m.a(part[None]).relu() for part in x),
    lambda m, x: m.a(x) + x.mean((2, 3), keepdim=True),
    lambda m, x: m.a(x) + x.flip(-1).mT.mT,
    lambda m, x: torch.add(m.a(x), x, alpha=3),
    lambda m, x: m.a(x) + 2,
    lambda m, x: (lambda y: y + y)(m.a(x)),
    lambda m, x: m.norm(m.a(x).relu()),
    lambda m, x: m.norm(m.a(m.a(x).relu()) + x),
    lambda m, x: torch.cat([m.a(x), m.b(x).relu()], 1)[:, 1:],
    lambda m, x: (m.a(x).relu(), {"other": m.b(x)}),
    lambda m, x: F.conv2d(m.b(x), m.a.weight * 2).relu(),
]


@pytest.mark.parametrize("forward", FORWARDS, ids=lambda forward: forward.__name__)
def test_other_inputs_give_the_model_s_outputs(forward):
    transposed = images(2, 4, 9, 7).mT
    fuse_and_check(Net(forward), images(), images() + 1, images(3, 4, 11, 6), transposed)


def test_a_caught_error_is_a_branch():
    fuse_and_check(Net(catches_an_error), images(2, 4, 8, 8), images())
    fuse_and_check(Net(catches_an_error), images(), images(2, 4, 8, 8))


def test_a_buffer_that_the_example_passed_as_an_input():
    model = Net(lambda m, x: m.block(x, m.total if len(x) == 1 else x.mean()))
    model.block = Net(lambda m, x, shift: m.a(x).relu() + shift)
    fuse_and_check(model, images(), images(2, 4, 8, 8) + 3)


def test_a_model_that_is_pruned_but_not_packed():
    model = Net(residual_block).eval()
    mg.prune(
        model, keep={"a.weight": torch.rand(4, 4, 3, 3) < 0.3, "norm.bias": torch.rand(4) < 0.5}
    )
    mg.prune(model, keep={"b.weight": torch.rand(4, 4, 1, 1) < 0.3})
    fast, x = fuse(model, images()), images(2, 4, 9, 9)
    torch.testing.assert_close(fast(x), model(x))
    assert operations(fast, x) == {"empty"}


def test_a_residual_block_runs_no_operator_of_torch_s():
    fast, _ = fuse_and_check(nn.Sequential(Net(residual_block), nn.MaxPool2d(2)), images())
    assert operations(fast, images(2, 4, 9, 40)) <= {"empty", "new_empty"}


def test_blocks_are_folded_inside_a_module_that_branches():
    def forward(m, x):
        return m.block(x) if x.sum() > 0 else x

    model = Net(forward)
    model.block = Net(residual_block)
    fast, _ = fuse_and_check(model, images().abs(), -images().abs())
    assert not {"batch_norm", "relu_", "add_"} & operations(fast, images().abs())


def test_other_arguments_take_their_own_branch():
    def forward(m, x, other=None, scale=1):
        y = m.a(x) * scale
        return y.relu() if other is None else y + other if other is not x else y

    x = images()
    others = [(x, images()), {"x": x, "scale": 3}, (x, None, 2.5), (x[0],)]
    fast, twin = fuse_and_check(Net(forward), (x,), *others)
    fast, twin = fuse_and_check(Net(forward), (x, images()), (x,))
    torch.testing.assert_close(fast(x, x), twin.a(x.double()).float())


def test_an_attribute_that_the_parent_sets_is_read_again():
    def outer(m, x):
        m.block.scale = float(len(x))
        return m.block(x)

    for example in (images(), images(2, 4, 8, 8)):
        model = Net(outer)
        model.block = Net(lambda m, x: m.a(x).relu() * m.scale)
        fuse_and_check(model, example, images(), images(3, 4, 8, 8), images(2, 4, 8, 8))


def test_python_s_random_numbers_and_stored_tensors_are_not_frozen():
    fast = fuse(prepare(Net(lambda m, x: m.a(x) * random.random()))[0], x := images())
    assert not fast(x).equal(fast(x))
    fast = fuse(prepare(Net(lambda m, x: (STORED.append(y := m.a(x)), y.relu())[1]))[0], x)
    STORED.clear()
    assert fast(x).equal(STORED.pop().relu())


def test_a_change_to_the_config_is_followed():
    fast, twin = fuse_and_check(Net(lambda m, x: m.a(x).relu() * m.config.scale), images())
    fast.config.scale = twin.config.scale = 3.0
    check(fast, twin, images())


def test_hooks_still_run():
    model = Net(residual_block)
    model.a.register_forward_hook(lambda module, inputs, output: output * 2)
    model.norm.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    fuse_and_check(model, images(), images(2, 4, 9, 9))


def test_the_model_is_left_alone_and_later_changes_do_not_reach_the_copy():
    packed, twin = prepare(Net(lambda m, x: residual_block(m, x) if len(x) == 1 else m.b(x)))
    before, random_state = copy.deepcopy(packed.train().state_dict()), torch.get_rng_state()
    fast = fuse(packed, torch.ones(1, 4, 8, 8))
    assert packed.training and torch.get_rng_state().equal(random_state)
    assert not any("forward" in vars(module) for module in packed.modules())
    torch.testing.assert_close(packed.state_dict(), before, rtol=0, atol=0)
    for tensor in (*packed.parameters(), packed.norm.running_mean):
        tensor.data.mul_(3)
    for x in (images(), images(2, 4, 8, 8), images(1, 4, 1, 1)):
        check(fast, twin, x)


def test_several_threads_at_once():
    packed, _ = prepare(nn.Sequential(Net(residual_block), Net(used_twice)))
    fast, inputs = fuse(packed, images()), [images(2, 4, 30 + n, 40) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fast, inputs * 8))
    assert all(y.equal(fast(x)) for x, y in zip(inputs * 8, results, strict=True))


def test_inference_mode():
    packed, twin = prepare(Net(residual_block))
    with torch.inference_mode():
        fast = fuse(packed, images())
        check(fast, twin, images())
    check(fast, twin, images())


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda fast: fast(images().requires_grad_()), "inference alone"),
        (lambda fast: torch.func.grad(lambda x: fast(x).sum())(images()), "inference alone"),
        (lambda fast: fast.train(), "cannot be trained"),
        (lambda fast: fast.requires_grad_(), "cannot be trained"),
        (lambda fast: fast.half(), "cannot be cast"),
        (lambda fast: fast.state_dict(), "cannot be saved"),
        (lambda fast: fast.load_state_dict({}), "cannot load"),
        (pickle.dumps, "cannot be pickled"),
    ],
)
def test_all_but_inference_is_refused(misuse, message):
    fast, twin = fuse_and_check(Net(residual_block), images())
    with pytest.raises(mg.MaskError, match=message):
        misuse(fast)
    with pytest.raises(RuntimeError, match="does not require grad"):
        fast(images()).sum().backward()
    check(copy.deepcopy(fast).eval().cpu(), twin, images())


def test_what_cannot_be_fused_is_refused():
    with pytest.raises(mg.MaskError, match=r"weight: is on meta.*CPU only"):
        fuse(nn.Linear(2, 2, device="meta"), torch.ones(2))
    layer, message = nn.Linear(2, 2), r"inside an mg\.masked block"
    with mg.masked(layer, {"weight": torch.eye(2)}), pytest.raises(mg.MaskError, match=message):
        fuse(layer, torch.ones(2))
    with pytest.raises(mg.MaskError, match="example_inputs: got 3"):
        fuse(nn.Linear(2, 2), 3)
    with pytest.raises(mg.MaskError, match=r"a\.bias: changed during a forward pass"):
        fuse(Net(lambda m, x: m.a(x) + m.a.bias.data.add_(1)[0]), images())


def test_a_wrong_input_gets_the_layer_s_own_error():
    fast, _ = fuse_and_check(Net(residual_block), images())
    with pytest.raises(RuntimeError, match="4 channels"):
        fast(images(1, 5, 8, 8))
