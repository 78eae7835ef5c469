"""Masked models in Accelerate, PEFT, `save_pretrained` and ONNX Runtime, with no callback."""

import copy

import onnxruntime
import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.testing import assert_close

import maskgrad as mg
from tests.integrations.runs import outcome
from tests.integrations.transformers_runs import TOKENS, WEIGHT, build, gpt, with_lora


def train(model, steps=2):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    return model.eval()


def logits(model):
    return model.eval()(TOKENS).logits


@pytest.mark.parametrize("kind", ["masked", "packed", "gated"])
def test_save_pretrained_then_from_pretrained_gives_equal_outputs(tmp_path, kind):
    model = train(build(kind))
    expected = logits(model)
    (model if kind == "masked" else mg.bake(model)).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(logits(loaded), expected, **({"rtol": 0, "atol": 0} if kind == "masked" else {}))
    mg.save(model, tmp_path / "masks.safetensors", only="masks")
    mg.load(loaded, tmp_path / "masks.safetensors")
    assert outcome(loaded) == outcome(model)


@pytest.mark.parametrize("is_packed", [False, True])
def test_new_tokens_train_through_both_ends_of_a_tie(tmp_path, is_packed):
    model = mg.train_only(gpt(), {"transformer.wte.weight": mg.at[-3:]})
    train(mg.pack(model) if is_packed else model)
    model.tie_weights()
    changed = model.lm_head.weight.ne(gpt().lm_head.weight).any(1)
    assert changed.tolist() == [False] * 17 + [True] * 3
    assert model.lm_head.weight.equal(model.transformer.wte.weight)
    mg.save(model, tmp_path / "tokens.safetensors", only="trainable")
    mg.load(base := gpt(), tmp_path / "tokens.safetensors")
    assert_close(logits(base), logits(model))
    assert base.lm_head.weight is base.transformer.wte.weight


def test_resizing_a_masked_embedding_is_a_clear_error():
    model = mg.freeze(gpt(), {"transformer.wte.weight": mg.at[:-3]})
    with pytest.raises(mg.MaskError, match=r"wte\.weight.*Resize before masking"):
        model.resize_token_embeddings(24, mean_resizing=False)
        model(TOKENS)


def test_a_lora_trains_over_a_pruned_base_and_may_be_masked_itself(tmp_path):
    model = with_lora(mg.prune(gpt(), {WEIGHT: mg.at[::2]}))
    layer = model.transformer.h[0].mlp.c_fc
    mg.freeze(model, {"*.lora_B.*": mg.at[:5]})
    train(model).save_pretrained(tmp_path)
    assert layer.lora_B["default"].weight.any(1).tolist() == [False] * 5 + [True] * 27
    assert not layer.base_layer.weight[::2].any()
    loaded = peft.PeftModel.from_pretrained(mg.prune(gpt(), {WEIGHT: mg.at[::2]}), tmp_path)
    assert logits(loaded).equal(logits(model))


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("order", ["prune first", "adapt first", "copy"])
def test_merging_a_lora_into_a_pruned_layer_is_refused_until_it_is_baked(safe_merge, order):
    model = with_lora(gpt() if order == "adapt first" else mg.prune(gpt(), {WEIGHT: mg.at[::2]}))
    if order == "adapt first":
        mg.prune(model, {"*.base_layer.weight": mg.at[::2]})
    model = train(copy.deepcopy(model) if order == "copy" else model)
    expected = logits(model)
    with pytest.raises(mg.MaskError, match=r"c_fc.*weight: is pruned.*mg\.bake"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert logits(model).equal(expected)
    assert not any("merge" in vars(module) for module in mg.bake(model).modules())
    assert_close(logits(model.merge_and_unload(safe_merge=safe_merge)), expected)


def test_an_adapter_that_keeps_the_zeros_merges_into_a_pruned_layer():
    config = peft.IA3Config(target_modules=["c_fc"], feedforward_modules=[], fan_in_fan_out=True)
    model = train(peft.get_peft_model(mg.prune(gpt(), {WEIGHT: mg.at[::2]}), config))
    expected = logits(model)
    assert_close(logits(model.merge_and_unload()), expected)


def test_merging_a_lora_into_a_frozen_layer_takes_effect():
    model = train(with_lora(mg.freeze(gpt(), {WEIGHT: mg.at[::2]})))
    expected = logits(model)
    assert_close(logits(model.merge_and_unload()), expected)


@pytest.mark.parametrize("kind", ["packed", "gated"])
def test_merging_a_lora_into_a_computed_weight_is_refused(kind):
    model = train(with_lora(build(kind)))
    expected = logits(model)
    with pytest.raises(mg.MaskError, match="a write to it would be lost"):
        model.merge_and_unload()
    assert logits(model).equal(expected)


@pytest.fixture
def accelerator():
    # Accelerate keeps its first settings for the whole process.
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    AcceleratorState._reset_state(reset_partial_state=True)


def test_accelerate_holds_elements_and_restores_its_state(accelerator, tmp_path):
    model = build("masked")
    weight = model.get_parameter(WEIGHT)
    before = weight.detach().clone()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    model, optimizer = accelerator.prepare(model, optimizer)

    def run():
        for rows in TOKENS.split(4):
            with accelerator.accumulate(model):
                accelerator.backward(model(rows, labels=rows).loss)
                optimizer.step()
                optimizer.zero_grad()
        return outcome(model)

    run()
    assert weight.ne(before).equal(mg.trainable(weight))
    accelerator.save_state(tmp_path)
    expected = run()
    accelerator.load_state(tmp_path)
    assert run() == expected
    mg.unprune(model, optimizer=optimizer)
    assert not mg.masks(accelerator.unwrap_model(model))[WEIGHT].pruned.any()


def test_accelerate_resumes_a_registered_schedule(accelerator, tmp_path):
    model = gpt()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    schedule = mg.schedules.Gradual(model, optimizer, 0.8, end=4, every=1)
    accelerator.register_for_checkpointing(schedule)

    def run():
        for rows in TOKENS.split(8):
            optimizer.zero_grad()
            accelerator.backward(model(rows, labels=rows).loss)
            optimizer.step()
            schedule.step()
        return outcome(model)

    run()
    accelerator.save_state(tmp_path)
    expected = run()
    accelerator.load_state(tmp_path)
    assert run() == expected


@pytest.mark.filterwarnings("ignore:`isinstance.treespec, LeafSpec.` is deprecated")
def test_a_baked_model_runs_in_onnx_runtime(tmp_path):
    sparse = mg.SparseLinear(8, 4, torch.rand(4, 8) < 0.4)
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Flatten(), nn.Linear(9, 8), nn.ReLU(), sparse)
    mg.pack(mg.freeze(mg.prune(model, {"0.weight": mg.at[:, 0]}), {"2.weight": mg.at[:4]}))
    mg.add_gates(model, mg.gates.TopK, params="2.weight")
    x = torch.randn(5, 2, 5)
    expected = model.eval()(x).detach()
    model[4] = sparse.to_dense()
    torch.onnx.export(mg.bake(model), (x,), tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(
        tmp_path / "model.onnx", providers=["CPUExecutionProvider"]
    )
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(torch.from_numpy(found), expected)
