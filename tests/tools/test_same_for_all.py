"""Attributes do not depend on their caller, and other libraries' classes stay as they are."""

import copy
import pickle
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import maskgrad as mg
from tests.test_package import run_python
from tests.tools.kinds import KEEP, X, build
from tests.tools.test_walkers import gated, packed

COMPUTED = ["gated", "packed-frozen", "packed-pruned", "sparse"]


@pytest.mark.parametrize("variant", COMPUTED)
def test_no_attribute_reads_the_call_stack(variant, monkeypatch):
    layer = build(variant)[0]
    monkeypatch.setattr(sys, "_getframe", None)
    weight = getattr(layer, "weight", None)
    buffers = dict(layer.named_buffers(recurse=False))
    is_parametrized = nn.utils.parametrize.is_parametrized(layer)
    monkeypatch.undo()
    assert weight is None if variant == "sparse" else weight.shape == KEEP.shape
    assert list(map(id, buffers.values())) == list(map(id, layer.buffers(recurse=False)))
    assert not is_parametrized


@pytest.mark.parametrize("variant", COMPUTED)
def test_buffers_compute_as_plain_tensors(variant):
    for buffer in build(variant).buffers():
        plain = buffer.clone()
        for operation in (torch.sub, torch.add, torch.mul, lambda a, b: 0.5 * a + 0.25 * b):
            result = operation(buffer, buffer)
            assert type(result) is torch.Tensor and result.equal(operation(plain, plain))


@pytest.mark.parametrize("variant", ["sparse", "packed-pruned"])
def test_a_pattern_survives_an_average_by_hand_and_refuses_edits(variant):
    average, model = build(variant), build(variant)
    for decay in (0.999, 0.9997, 0.7):
        own, theirs = average[0].weight_pattern, model[0].weight_pattern
        own.data.copy_((decay * own + (1 - decay) * theirs).to(own.dtype))
    for edit in (lambda b: b.zero_(), lambda b: b.data.add_(1), lambda b: torch.neg(b, out=b)):
        with pytest.raises(mg.MaskError, match="cannot be edited in place"):
            edit(average[0].weight_pattern)
    assert average(X).equal(model(X))


def test_an_average_older_than_the_first_mask_follows_and_no_class_changes():
    run_python("""
import torch
from torch.optim.swa_utils import AveragedModel
before, model = dict(vars(AveragedModel)), torch.nn.Linear(4, 1)
average = AveragedModel(model)
average.update_parameters(model)
import maskgrad as mg
average.update_parameters(mg.prune(model, mg.at[:, :3]))
assert average.module.weight.count_nonzero() == 1 and dict(vars(AveragedModel)) == before
""")


def test_copies_of_an_average_follow_too_and_a_plain_one_pickles_plainly():
    model = build("pruned")
    for average in (
        copy.deepcopy(AveragedModel(model)),
        pickle.loads(pickle.dumps(AveragedModel(model))),
    ):
        average.update_parameters(mg.prune(copy.deepcopy(model), {"2.weight": mg.at[0]}))
        assert "2.weight" in mg.masks(average.module)
    plain = pickle.dumps(AveragedModel(nn.Linear(2, 2)))
    assert b"maskgrad" not in plain and type(pickle.loads(plain)) is AveragedModel


def language_model():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=9, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("path", ["", "transformer", "transformer.h.0.mlp.c_fc"])
@pytest.mark.parametrize("convert", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_save_pretrained_after_packing_any_part(path, convert, tmp_path):
    import transformers

    before, ids = dict(vars(transformers.PreTrainedModel)), torch.arange(5)[None]
    language_model().save_pretrained(tmp_path)
    model = convert(transformers.GPT2LMHeadModel.from_pretrained(tmp_path))
    mg.prune(model, {"*.c_fc.weight": mg.at[0]})
    mg.pack(model.get_submodule(path))
    convert(model).save_pretrained(tmp_path)
    assert_close(transformers.GPT2LMHeadModel.from_pretrained(tmp_path)(ids)[0], model(ids)[0])
    assert dict(vars(transformers.PreTrainedModel)) == before
    assert "transformer.h.0.mlp.c_fc.weight_values" in model.state_dict()
    assert type(mg.unpack(model)) is transformers.GPT2LMHeadModel


def test_save_pretrained_refuses_to_drop_gates(tmp_path):
    model = gated(language_model())
    with pytest.raises(mg.MaskError, match=r"mg\.bake"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    mg.bake(model).save_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_save_pretrained_of_diffusers(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = diffusers.UNet2DModel(4, block_out_channels=[8], norm_num_groups=2, **blocks)
    packed(model).save_pretrained(tmp_path)
    x = torch.randn(1, 3, 4, 4)
    assert_close(diffusers.UNet2DModel.from_pretrained(tmp_path)(x, 1)[0], model(x, 1)[0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("names", ["*", "layers.1.*", "*.out_proj.*", "*bias", "*.linear1.*"])
@pytest.mark.parametrize("how", ["pack", "gate", "masked"])
def test_a_padded_batch_in_torchs_encoder(how, names, is_wrapped, monkeypatch):
    if is_wrapped:
        for layer in (nn.TransformerEncoderLayer, nn.MultiheadAttention):
            monkeypatch.setattr(layer, "forward", lambda *a, f=layer.forward, **k: f(*a, **k))
    layer = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16)).eval()
    twin = copy.deepcopy(mg.prune(model, {names: mg.at[0]}))
    x, padding = X.view(2, 3, 16), torch.tensor([[False, False, True], [False, False, False]])
    if how == "pack":
        mg.pack(model)
    elif how == "gate":
        mg.add_gates(model, mg.gates.Threshold, names)
    with torch.no_grad(), mg.masked(model, {names: torch.ones(())} if how == "masked" else {}):
        for options in ({}, {"src_key_padding_mask": padding}):
            assert_close(model(x, **options), twin(x, **options))
    assert b"maskgrad" not in pickle.dumps(mg.bake(model))


def doubled(function):
    return lambda *arguments: 2 * function(*arguments)


@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize("method", ["forward", "_conv_forward"])
@pytest.mark.parametrize("verb", [mg.prune, mg.freeze])
def test_a_replaced_method_is_called(verb, method, on_class, is_before, monkeypatch):
    layer, x = verb(nn.Conv2d(3, 4, 3), mg.at[0]), torch.randn(1, 3, 5, 5)
    expected, replacement = 2 * layer(x), doubled(getattr(nn.Conv2d, method))

    def replace(layer):
        if on_class:
            monkeypatch.setattr(nn.Conv2d, method, replacement)
        else:
            setattr(layer, method, types.MethodType(replacement, layer))

    for step in (replace, mg.pack)[:: 1 if is_before else -1]:
        step(layer)
    assert_close(layer(x), expected)


def test_a_device_map_does_not_fold_a_gate_into_its_weight():
    run_python(f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
import pytest, torch, maskgrad as mg
import tests.accelerator.simulated_device
layer = torch.nn.Linear(4, 4)
mg.add_gates(layer, mg.gates.HardConcrete)
with torch.no_grad(), pytest.raises(mg.MaskError, match="twice"):
    torch.nn.Parameter(layer.weight.to("sim"))  # as accelerate moves a parameter
""")
