"""Frozen and pruned elements in models from transformers and PEFT."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import maskgrad as mg
from tests.oracle import random_masks

IDS = torch.tensor([[1, 5, 9]])


@pytest.fixture
def model():
    config = LlamaConfig(
        vocab_size=12,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config).eval()
    return mg.prune(model, where=random_masks(model))


def test_resizing_after_masking_is_a_clear_error(model):
    with pytest.raises(mg.MaskError, match=r"embed_tokens.weight: has shape \(14, 8\) now"):
        model.resize_token_embeddings(14, mean_resizing=False)
        model(IDS)


def test_save_pretrained_gives_equal_outputs(model, tmp_path):
    model.save_pretrained(tmp_path)
    assert torch.equal(LlamaForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)
