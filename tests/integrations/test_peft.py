"""LoRA whose updates are masked like their base."""

import copy
import io

import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import maskgrad as mg
from maskgrad.integrations.peft import mask_adapters
from tests.integrations.transformers_runs import TOKENS, WEIGHT, gpt

LAYERS = {
    "linear": (lambda: nn.Linear(6, 4), (5, 6), {}),
    "bias": (lambda: nn.Linear(6, 4), (5, 6), {"lora_bias": True, "use_rslora": True}),
    "transposed": (lambda: Conv1D(4, 6), (2, 5, 6), {"fan_in_fan_out": True}),
    "conv1d": (lambda: nn.Conv1d(3, 4, 3, stride=2), (2, 3, 9), {}),
    "conv2d": (lambda: nn.Conv2d(3, 4, 3, padding=1), (2, 3, 5, 5), {}),
    "circular": (lambda: nn.Conv2d(3, 4, 3, padding=1, padding_mode="circular"), (2, 3, 5, 5), {}),
    "embedding": (lambda: nn.Embedding(6, 4), None, {}),
}


def adapted(kind="linear", prepare=lambda base: base, **more):
    torch.manual_seed(0)
    make, shape, options = LAYERS[kind]
    base = nn.Sequential(make())
    keep = torch.rand(base[0].weight.shape) < 0.5
    prepare(mg.prune(base, keep={"0.weight": keep}))
    config = peft.LoraConfig(r=2, target_modules=["0"], **options | more)
    return peft.get_peft_model(base, config), torch.randn(shape) if shape else torch.arange(6), keep


def train(model, x):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).sin().sum().backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_keeps_the_outputs_and_the_zeros(kind, safe_merge):
    model, x, keep = adapted(kind, lora_dropout=0.2)
    start = model(x)
    expected = train(mask_adapters(model), x)(x)
    assert not torch.allclose(expected, start, atol=0.01)
    model.merge_adapter(safe_merge=safe_merge)
    model.unmerge_adapter()
    with model.disable_adapter():
        assert_close(model(x), start)
    merged = copy.deepcopy(model).merge_and_unload(safe_merge=safe_merge)
    assert_close(merged(x), expected)
    assert (merged[0].weight != 0).equal(keep) and mg.masks(merged)["0.weight"].pruned.equal(~keep)


@pytest.mark.parametrize("prepare", [lambda base: base, mg.pack], ids=["masked", "packed"])
def test_gradients_are_those_of_the_masked_sum(prepare):
    model, x, keep = adapted(prepare=prepare, init_lora_weights=False)
    layer = mask_adapters(model).base_model.model[0]
    inputs = a, b, _ = layer.lora_A.default.weight, layer.lora_B.default.weight, x.requires_grad_()
    weight = layer.base_layer.weight + keep * (b @ a) * 4
    outputs = model(x), x @ weight.T + layer.base_layer.bias
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.sin().sum(), inputs) for output in outputs))


def test_the_backward_pass_keeps_nothing_of_the_weights_size():
    model, x, _ = adapted()
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        mask_adapters(model)(x)
    assert sizes and 24 not in sizes


def test_a_saved_adapter_loads_and_a_second_one_is_masked_too(tmp_path):
    model, x, keep = adapted()
    train(mask_adapters(model), x).save_pretrained(tmp_path)
    other = adapted()[0]
    mask_adapters(other).load_adapter(tmp_path, "second")
    other.set_adapter("second")
    assert_close(other(x), model(x))
    assert (other.merge_and_unload()[0].weight != 0).equal(keep)


@pytest.mark.parametrize("kind", LAYERS)
def test_peft_saves_and_loads_it_masked(kind, tmp_path):
    model, x, keep = adapted(kind)
    train(mask_adapters(model), x)
    for folder in ("first", "second"):
        model.save_pretrained(tmp_path / folder)
        loaded = peft.PeftModel.from_pretrained(adapted(kind)[0].unload(), tmp_path / folder)
        assert_close(loaded(x), model(x))
        model = loaded
    torch.save(model, file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), model(x))
    assert (model.merge_and_unload()[0].weight != 0).equal(keep)


def test_only_the_layers_that_were_masked_come_back_masked(tmp_path):
    base, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(4)
    fresh = copy.deepcopy(mg.prune(base, {"0.weight": torch.eye(4)}))
    config = peft.LoraConfig(target_modules=["0", "1"], init_lora_weights=False)
    model = mask_adapters(peft.get_peft_model(base, config))
    model.save_pretrained(tmp_path)
    assert_close(peft.PeftModel.from_pretrained(fresh, tmp_path)(x), model(x))
    assert type(config) is peft.LoraConfig


def test_a_saved_adapter_is_never_used_unmasked(tmp_path, monkeypatch):
    model, x, _ = adapted()
    mask_adapters(model).save_pretrained(tmp_path)
    with pytest.raises(mg.MaskError, match="base weight has no masks"):
        peft.PeftModel.from_pretrained(nn.Sequential(nn.Linear(6, 4)), tmp_path)(x)
    with pytest.raises(ValueError, match="masked_layers"):
        adapted()[0].load_adapter(tmp_path, "beside a plain one")
    saved_type = model.peft_config["default"].to_dict()["peft_type"]
    monkeypatch.delitem(peft.PEFT_TYPE_TO_CONFIG_MAPPING, saved_type)
    with pytest.raises(KeyError, match="import maskgrad"):
        peft.PeftModel.from_pretrained(nn.Sequential(nn.Linear(6, 4)), tmp_path)


@pytest.mark.parametrize("kind", LAYERS)
def test_the_backward_pass_uses_the_scale_and_the_mask_of_its_forward_pass(kind):
    model, x, _ = adapted(kind, init_lora_weights=False)
    trained = [p for p in mask_adapters(model).parameters() if p.requires_grad]
    with rescale_adapter_scale(model, 0.5):
        expected = torch.autograd.grad(model(x).sin().sum(), trained)
        loss = model(x).sin().sum()
    mg.prune(model, {"*.base_layer.weight": mg.at[0]})
    assert_close(torch.autograd.grad(loss, trained), expected)


def test_half_precision_merges_into_the_same_zeros():
    model, x, keep = adapted(prepare=nn.Module.bfloat16)
    expected = train(mask_adapters(model), x.bfloat16())(x.bfloat16())
    merged = model.merge_and_unload()
    assert_close(merged(x.bfloat16()), expected, atol=0.03, rtol=0.03)
    assert (merged[0].weight != 0).equal(keep)


def test_what_cannot_be_masked_is_refused():
    with pytest.raises(mg.MaskError, match="no adapter on a pruned weight"):
        mask_adapters(adapted(prepare=mg.bake)[0])
    with pytest.raises(mg.MaskError, match="uses DoraLinearVariant"):
        mask_adapters(adapted(use_dora=True)[0])
    model = adapted()[0]
    model.merge_adapter()
    with pytest.raises(mg.MaskError, match="merged already"):
        mask_adapters(model)
    config = peft.IA3Config(target_modules=["0"], feedforward_modules=[])
    with pytest.raises(mg.MaskError, match=r"is a peft\.tuners\.ia3"):
        mask_adapters(peft.get_peft_model(adapted()[0].unload(), config))


def masked_embedding_adapter():
    base = mg.prune(torch.nn.Sequential(torch.nn.Embedding(4, 4)), {"0.weight": mg.at[:, :2]})
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    return mask_adapters(peft.get_peft_model(base, config)).eval()


def test_an_adapter_whose_base_was_baked_raises():
    model = mg.bake(masked_embedding_adapter())
    with pytest.raises(mg.MaskError, match="base weight has no masks"):
        model(torch.tensor([1]))


def test_a_mixed_batch_through_a_masked_embedding_is_refused():
    with pytest.raises(mg.MaskError, match="mixed batch"):
        masked_embedding_adapter()(torch.tensor([1, 2]), adapter_names=["default", "__base__"])


def test_the_adapters_of_transformers_come_back_masked_too(tmp_path):
    def base():
        return mg.prune(gpt(), {WEIGHT: mg.at[::2]}).eval()

    model, loaded = base(), base()
    options = {"target_modules": ["c_fc", "c_attn"], "fan_in_fan_out": True}
    model.add_adapter(peft.LoraConfig(**options, init_lora_weights=False))
    mask_adapters(model).save_pretrained(tmp_path)
    loaded.load_adapter(tmp_path)
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits)
