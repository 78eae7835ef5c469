"""Small models of real families, fused on one input and run on others."""

import pytest
import torch
import transformers as hf
from torch import nn

from maskgrad.inference import fuse
from tests.inference.helpers import check, fuse_and_check, operations, prepare

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SIZES, "intermediate_size": 48, "vocab_size": 50, "initializer_range": 0.2}
CONFIGS = {
    "bert": TEXT,
    "distilbert": {**SIZES, "hidden_dim": 48, "vocab_size": 50, "initializer_range": 0.2},
    "gpt2": {**SIZES, "vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0},
    "llama": TEXT,
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]},
    "mobilenet_v2": {"depth_multiplier": 0.25, "tf_padding": False},
    "convnext": {
        "hidden_sizes": [8, 16],
        "depths": [1, 1],
        "num_stages": 2,
        "layer_scale_init_value": 1.0,
    },
    "vit": {**SIZES, "intermediate_size": 48, "image_size": 64, "patch_size": 16},
}


def build(family, auto=hf.AutoModel):
    return auto.from_config(hf.AutoConfig.for_model(family, **CONFIGS[family]))


def tokens(batch, length):
    mask = torch.arange(length) < torch.linspace(length, 3, batch)[:, None]
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2", "llama"])
def test_text_models_take_other_lengths_and_padded_batches(family):
    hidden_states = {**tokens(2, 9), "output_hidden_states": True}
    others = tokens(3, 21), tokens(1, 4), {"input_ids": tokens(2, 9)["input_ids"]}, hidden_states
    fuse_and_check(build(family), tokens(1, 12), *others)


@pytest.mark.parametrize("family", ["resnet", "mobilenet_v2", "convnext", "vit"])
def test_image_models_take_other_batches_and_sizes(family):
    other = torch.randn(3, 3, 64, 64 if family == "vit" else 75)
    hidden_states = {"pixel_values": other, "output_hidden_states": True}
    channels_last = other.contiguous(memory_format=torch.channels_last)
    fuse_and_check(build(family), torch.randn(1, 3, 64, 64), other, channels_last, hidden_states)


def test_all_of_a_resnet_is_folded():
    fast, _ = fuse_and_check(build("resnet"), x := torch.randn(1, 3, 64, 64))
    assert not {"batch_norm", "relu", "add_", "max_pool2d"} & operations(fast, x)


def test_a_language_model_generates():
    packed, twin = prepare(build("llama", hf.AutoModelForCausalLM))
    fast, prompt = fuse(packed, tokens(1, 12)), tokens(1, 9)
    assert fast.config.vocab_size == 50
    assert fast.generate(**prompt, max_new_tokens=5).equal(
        twin.generate(**prompt, max_new_tokens=5)
    )


def test_torch_s_encoder_with_a_padded_batch():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    packed, twin = prepare(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    padding = torch.arange(9) >= torch.tensor([[9], [5]])
    inputs = {"src": torch.randn(2, 9, 16), "src_key_padding_mask": padding}
    check(fuse(packed, torch.randn(1, 12, 16)), twin, inputs)
