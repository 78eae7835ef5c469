"""Tools that put something else in a masked parameter's place."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import maskgrad as mg
from tests.oracle import train

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def remove_parametrization(layer):
    parametrize.remove_parametrizations(layer, "weight")


NORMS = {
    "weight_v": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    "weight_orig": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "parametrizations.weight.original1": (parametrizations.weight_norm, remove_parametrization),
    "parametrizations.weight.original": (parametrizations.spectral_norm, remove_parametrization),
}
LAYERS = {
    "linear": lambda: (nn.Linear(4, 4), torch.randn(5, 4)),
    "conv": lambda: (nn.Conv1d(4, 4, 3), torch.randn(2, 4, 5)),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("verb", [mg.prune, mg.freeze])
def test_masks_follow_the_removal_of_a_norm(name, kind, verb):
    (layer, x), (add, remove) = LAYERS[kind](), NORMS[name]
    verb(add(layer), {name: mg.at[:, 0]})(x)
    remove(layer)
    before = layer.weight.detach().clone()
    train(layer, x)
    assert (layer.weight == before).flatten(1).all(0).view(before[0].shape).nonzero()[
        :, 0
    ].unique().tolist() == [0]
    assert not [key for key in vars(mg.bake(layer)) if "maskgrad" in key]


def pickled(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        ("weight_g", "weight_v"),
        ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ],
)
def test_masks_on_a_norms_scale_follow_or_stop_training(name, norm):
    add, remove = NORMS[norm]
    layer = mg.prune(add(nn.Linear(4, 4)), {name: mg.at[0]})
    remove(layer)
    train(layer, x := torch.randn(5, 4))
    assert layer.weight.any(1).tolist() == [False, True, True, True]
    remove(layer := mg.freeze(add(nn.Linear(4, 4)), {name: mg.at[0]}))
    with pytest.raises(mg.MaskError, match="cannot follow"):
        train(layer, x)
    train(mg.unfreeze(layer), x)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


@pytest.mark.parametrize(
    ("verb", "function", "holds"),
    [
        (mg.prune, nn.Softplus(), False),
        (mg.prune, Symmetric(), False),
        (mg.freeze, Symmetric(), False),
        (mg.prune, nn.Tanh(), True),
        (mg.freeze, nn.Softplus(), True),
    ],
)
@pytest.mark.parametrize("is_second", [False, True])
def test_a_later_parametrization_holds_or_is_refused(verb, function, holds, is_second):
    layer, x = verb(nn.Linear(4, 4), mg.at[0, 1]), torch.randn(5, 4)
    if is_second:
        parametrize.register_parametrization(layer, "weight", nn.Identity())
    if holds:
        parametrize.register_parametrization(layer, "weight", function)
    else:
        earlier = layer(x)
        with pytest.raises(mg.MaskError, match="parametrization"):
            parametrize.register_parametrization(layer, "weight", function)
        assert layer(x).equal(earlier)
    before = layer.weight[0, 1].item()
    train(layer, x)
    assert layer.weight[0, 1] == before


def test_a_refused_parametrization_with_an_inverse_leaves_the_weight():
    layer = mg.prune(nn.Linear(4, 4), mg.at[1, 2])
    before = layer.weight.detach().clone()
    with pytest.raises(mg.MaskError, match="parametrization"):
        parametrizations.orthogonal(layer)
    assert layer.weight.equal(before)


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=16, num_hidden_layers=1, tie_word_embeddings=False, **sizes)
    return LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("verb", [mg.prune, mg.freeze])
@pytest.mark.parametrize("size", [12, 24])
@pytest.mark.parametrize("then", [nn.Module.eval, mg.pack])
def test_resizing_an_untied_head_stops_training_until_it_is_masked_again(verb, size, then):
    model = then(verb(tiny_llama(), {"lm_head.weight": mg.at[:4]}))
    model.resize_token_embeddings(size, mean_resizing=False)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(mg.MaskError, match=r"lm_head\.weight: its layer was replaced"):
        optimizer.step()
    verb(model, {"lm_head.weight": mg.at[:4]})
    optimizer.step()


def test_a_fresh_head_or_a_masked_copy_is_no_loss():
    model = mg.prune(nn.Sequential(nn.Linear(4, 4)), {"0.weight": mg.at[0]})
    model[0] = copy.deepcopy(model[0])
    assert list(mg.masks(model)) == ["0.weight"]
    model[0] = nn.Linear(4, 2)
    assert not mg.masks(model)


def quantized(model, name="Int8WeightOnlyConfig"):
    from torchao import quantization

    quantization.quantize_(model, getattr(quantization, name)())
    return model


@pytest.mark.parametrize("verb", [mg.prune, mg.freeze])
@pytest.mark.parametrize("name", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_a_masked_model_quantizes_as_the_baked_one(verb, name):
    model, ids = verb(tiny_llama(), {"*_proj.weight": mg.at[:, ::2]}), torch.arange(8)[None]
    expected = quantized(mg.bake(copy.deepcopy(model)), name)(ids).logits
    assert quantized(model, name)(ids).logits.equal(expected)
    assert copy.deepcopy(model)(ids).logits.equal(expected) and model.state_dict()


def test_single_elements_of_a_quantized_weight_are_refused():
    layer = quantized(nn.Linear(8, 8))
    with pytest.raises(mg.MaskError, match="quantize it afterwards"):
        mg.prune(layer, mg.at[0])
    assert not mg.freeze(layer).bias.requires_grad


def test_an_offloaded_weight_is_refused():
    import accelerate

    model = accelerate.cpu_offload(nn.Sequential(nn.Linear(4, 4)), torch.device("cpu"))
    with pytest.raises(mg.MaskError, match="offloaded"):
        mg.prune(model, {"0.weight": mg.at[0]})
    assert not mg.masks(model)


def test_masks_load_with_the_defaults_of_torch_load():
    masks = mg.masks(mg.prune(nn.Linear(4, 4), mg.at[0]))
    torch.testing.assert_close(torch.load(io.BytesIO(pickled(masks))), masks)
