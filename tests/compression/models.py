"""Tiny models with inputs that have structure, so that there is something to refit to."""

import copy

import torch
import transformers
from torch import nn

from maskgrad.core.running import call_model, output_tensors

SIZES = {
    "vocab_size": 30,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
}


def vectors(count=24):
    mixing = torch.randn(4, 12, generator=torch.Generator().manual_seed(0))
    return list(torch.randn(count, 16, 4) @ mixing)


def perceptron():
    layers = nn.Linear(12, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 5)
    return nn.Sequential(*layers), vectors()


def tokens(count=14):
    def batch():
        real = torch.arange(10) < torch.randint(3, 11, (12, 1))
        return {"input_ids": torch.randint(3, 30, (12, 10)) * real, "attention_mask": real.long()}

    return [batch() for _ in range(count)]


def bert():
    return transformers.BertForTokenClassification(transformers.BertConfig(**SIZES)), tokens()


def llama():
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config), tokens()


def mixtral():
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=4)
    return transformers.MixtralForCausalLM(config), tokens()


def t5():
    config = transformers.T5Config(vocab_size=30, d_model=32, d_kv=8, d_ff=64, num_layers=1)
    batches = [batch | {"decoder_input_ids": batch["input_ids"][:, :6]} for batch in tokens()]
    return transformers.T5ForConditionalGeneration(config), batches


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32], depths=[1, 2], layer_type="basic", num_labels=5
    )
    model, images = transformers.ResNetForImageClassification(config), torch.randn(96, 3, 24, 24)
    images = images.cumsum(-1) / 3 + torch.randn(96, 3, 1, 1)
    torch.optim.swa_utils.update_bn([images], model)
    return model, list(images.split(8))


def encoder():
    layer = nn.TransformerEncoderLayer(12, 4, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 2), [x.view(2, 8, 12) for x in vectors(14)]


def with_copy(build):
    """A model in `eval()`, its copy, inputs to compress with, and two batches to test on."""
    torch.manual_seed(0)
    model, batches = build()
    return model.eval(), copy.deepcopy(model), batches[:-2], batches[-2:]


@torch.no_grad()
def error(model, original, batches):
    def outputs(each):
        found = [output_tensors(call_model(each, batch))[0].float() for batch in batches]
        if isinstance(batches[0], dict) and "decoder_input_ids" not in batches[0]:
            found = [x[b["attention_mask"] > 0] for x, b in zip(found, batches, strict=True)]
        return torch.cat(found)

    expected = outputs(original)
    return float((outputs(model) - expected).norm() / expected.norm())


def assert_same(model, twin):
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
