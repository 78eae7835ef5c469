"""Walking containers, example inputs, and running a model without side effects."""

import dataclasses
import random
from collections import OrderedDict, UserDict, deque, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch import nn

import maskgrad as mg
from maskgrad.core import running

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object


CONTAINERS = [
    lambda a, b: (a, None, [b]),
    lambda a, b: deque([a, b], 2),
    lambda a, b: OrderedDict(a=a, b={"c": b}),
    lambda a, b: UserDict(a=a, b=b),
    lambda a, b: torch.return_types.max([a, b]),
    Pair,
    Record,
]


@pytest.mark.parametrize("make", CONTAINERS)
def test_mapping_keeps_the_type_and_the_order_and_leaves_the_original(make):
    tree = make(torch.tensor(1), torch.tensor(2))
    mapped = running.map_tensors(lambda tensor: tensor * 10, tree)
    assert type(mapped) is type(tree)
    assert running.tensors_in(mapped) == [10, 20]
    assert running.leaves(tree) == [1, 2]


def test_a_read_only_mapping_becomes_a_dict():
    assert running.map_leaves(str, MappingProxyType({"a": 1})) == {"a": "1"}


def test_leaves_are_named_and_a_cycle_ends():
    tree = {"a": [Record(1, 2)]}
    tree["again"] = tree
    assert dict(running.named_leaves(tree)) == {"['a'][0].first": 1, "['a'][0].second": 2}


def test_the_containers_of_transformers():
    transformers = pytest.importorskip("transformers")
    x, cache = torch.ones(1, 1, 1, 1), transformers.DynamicCache()
    cache.update(x, x, 0)
    output = transformers.modeling_outputs.CausalLMOutputWithPast(logits=x, past_key_values=cache)
    assert running.output_tensors(output) == running.output_tensors((x, cache)) == [x]
    assert running.map_tensors(torch.neg, output).logits == -output.logits
    batch = transformers.BatchEncoding({"input_ids": x})
    assert running.map_tensors(torch.neg, batch).input_ids == -batch.input_ids


def test_outputs_are_found_in_other_objects():
    normal = torch.distributions.Normal(torch.tensor(1.0), torch.tensor(2.0))
    assert running.output_tensors({"posterior": normal}) == [1, 2]


def test_the_model_gets_a_copy_of_its_inputs():
    x = -torch.ones(2)
    for inputs in (x, (x,), [x], {"input": x}):
        assert not running.call_model(nn.ReLU(inplace=True), inputs).any()
    assert x.all()
    first, second = running.copy_tensors((x, x))
    assert first is second and first is not x


@pytest.mark.parametrize("inputs", [None, "text", np.ones(2), {0: torch.ones(2)}])
def test_other_inputs_are_refused(inputs):
    with pytest.raises(mg.MaskError, match=r"example_inputs: got .* a tuple"):
        running.as_arguments(inputs)


class Caching(nn.BatchNorm1d):
    length = 0

    def forward(self, x):
        self.length, self.last = len(x), x
        return super().forward(x + torch.rand(()) + random.random() + np.random.rand())


@pytest.mark.parametrize("block", [running.without_side_effects, running.observing])
def test_a_run_that_raises_leaves_nothing_behind(block):
    def draws():
        return torch.rand(()), random.random(), np.random.rand()

    model = Caching(2)
    with block(model):
        expected = draws()
    with pytest.raises(KeyError), block(model):
        model(torch.ones(3, 2))
        assert model.training == (block is running.without_side_effects)
        raise KeyError
    assert draws() == expected
    assert model.training and model.length == 0 and not hasattr(model, "last")
    assert not model.running_mean.any() and torch.backends.mha.get_fastpath_enabled()


def test_the_random_state_may_move_on():
    draws = []
    for _ in range(2):
        with running.observing(nn.ReLU(), restore_rng=False):
            draws.append(torch.rand(()))
    assert draws[0] != draws[1]


def test_hooks_that_a_model_installs_once_are_not_installed_again():
    class Installing(nn.Identity):
        def forward(self, x):
            if not getattr(self, "is_installed", False):
                self.is_installed = bool(self.register_forward_hook(lambda *_: None))
            return x

    model = Installing()
    for _ in range(2):
        with running.observing(model):
            model(torch.ones(1))
    assert len(model._forward_hooks) == 1
