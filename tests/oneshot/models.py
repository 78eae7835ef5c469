"""Tiny language models, and the plainest way to prune a model block by block."""

import torch
import transformers

import maskgrad as mg

SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
OPTIONS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "llama4_text": {"num_local_experts": 4, "head_dim": 8, "intermediate_size_mlp": 24},
    "gemma2": {"head_dim": 8, "sliding_window": 4},
}
IDS = torch.randint(1, 40, (2, 6, 16), generator=torch.Generator().manual_seed(0))


def language_model(kind="llama", dtype=torch.float32, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | OPTIONS.get(kind, {}) | sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def prune_in_turn(model, run, batches, blocks, *arguments, **options):
    """Each of the patterns in `blocks` in a call of its own, which runs all before it anew."""
    for params in blocks:
        mg.prune_oneshot(model, run, batches, *arguments, params=params, **options)
    return model


def assert_same_weights(model, twin, tolerance=1e-5):
    torch.testing.assert_close(
        model.state_dict(), twin.state_dict(), atol=tolerance, rtol=tolerance
    )
