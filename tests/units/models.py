"""Tiny models of each family, with a function that draws their inputs."""

import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn


def block(inputs, outputs, size=3, groups=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def vgg():
    features = [block(3, 8), nn.MaxPool2d(2), block(8, 12), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(48, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 5))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.bottom = block(3, 4), block(4, 8), block(8, 12)
        self.up, self.third = nn.ConvTranspose2d(12, 8, 2, 2), block(16, 8)
        self.fourth, self.head = block(12, 4), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        first = self.first(x)
        second = self.second(F.max_pool2d(first, 2))
        x = self.third(torch.cat([second, self.up(self.bottom(F.avg_pool2d(second, 2)))], 1))
        x = F.interpolate(x, scale_factor=2, mode="bilinear")
        return self.head(self.fourth(torch.cat([first, x], dim=1)))


class SqueezeExcite(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down, self.up = nn.Linear(width, 4), nn.Linear(4, width)

    def forward(self, x):
        scale = self.up(self.down(x.mean((2, 3))).relu()).sigmoid()
        return x * scale.view(*x.shape[:2], 1, 1)


class SEResNeXt(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = block(3, 8), nn.Linear(8, 5)
        layers = block(8, 16, 1), block(16, 16, groups=4), block(16, 8, 1, 2), SqueezeExcite(8)
        self.branch = nn.Sequential(*layers)

    def forward(self, x):
        x = self.stem(x)
        branch = self.branch(x)
        branch += x
        return self.head(F.adaptive_avg_pool2d(branch, 1).view(x.size(0), -1))


class FusedAttention(nn.Module):
    """As vision libraries write it: one projection, and every size spelled out."""

    def __init__(self):
        super().__init__()
        self.num_heads, self.head_dim = 3, 4
        self.qkv, self.proj = nn.Linear(12, 36), nn.Linear(12, 12)
        self.gate_up, self.down = nn.Linear(12, 20), nn.Linear(10, 12)

    def forward(self, x):
        batch, length, _ = x.shape
        fused = self.qkv(x).reshape(batch, length, 3, self.num_heads, self.head_dim)
        query, key, value = fused.permute(2, 0, 3, 1, 4).unbind(0)
        mixed = (query @ key.transpose(-2, -1) / 2).softmax(-1) @ value
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def images(batch=2, side=16):
    return torch.randn(batch, 3, side, side)


def tokens(batch=2, side=16):
    mask = torch.ones(batch, side // 2, dtype=torch.long)
    mask[1:, -2:] = 0
    return {"input_ids": torch.randint(3, 30, mask.shape), "attention_mask": mask}


WIDTHS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDTHS |= {"intermediate_size": 24, "initializer_range": 0.3}
TEXT = {"vocab_size": 30, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
STAGES = {"hidden_sizes": [16, 32], "depths": [2, 1]}


def llama(**options):
    config = tf.LlamaConfig(**WIDTHS, **TEXT, num_key_value_heads=2, **options)
    return tf.LlamaForCausalLM(config)


def gpt2(**options):
    config = tf.GPT2Config(n_embd=16, n_layer=2, n_head=4, initializer_range=0.3, **TEXT, **options)
    return tf.GPT2LMHeadModel(config)


def mobilenet():
    config = tf.MobileNetV2Config(depth_multiplier=0.1, expand_ratio=2, finegrained_output=False)
    config.initializer_range = 0.3
    return tf.MobileNetV2ForImageClassification(config)


MODELS = {
    "vgg": (vgg, images),
    "unet": (UNet, images),
    "se-resnext": (SEResNeXt, images),
    "fused": (FusedAttention, lambda batch=2, side=16: torch.randn(batch, side, 12)),
    "resnet": (
        lambda: tf.ResNetForImageClassification(tf.ResNetConfig(embedding_size=8, **STAGES)),
        images,
    ),
    "mobilenet": (mobilenet, images),
    "convnext": (
        lambda: tf.ConvNextForImageClassification(
            tf.ConvNextConfig(
                num_stages=2, layer_scale_init_value=1.0, initializer_range=0.3, **STAGES
            )
        ),
        images,
    ),
    "bert": (lambda: tf.BertForSequenceClassification(tf.BertConfig(**WIDTHS, **TEXT)), tokens),
    "vit": (
        lambda: tf.ViTForImageClassification(tf.ViTConfig(image_size=16, patch_size=8, **WIDTHS)),
        lambda batch=2, side=16: images(batch),
    ),
    "gpt2": (gpt2, tokens),
    "llama": (llama, tokens),
}


def settled(model):
    """In `eval()`, with no bias or statistic at a value that would hide a mistake."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1 and tensor.is_floating_point():
                is_scale = name.endswith(("weight", "running_var", "scale_parameter"))
                tensor.uniform_(0.5, 1.5) if is_scale else tensor.normal_(0.1, 0.2)
    return model.eval()


def calibrated(model, inputs):
    """With true statistics, under which a deep network's output still depends on its input."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.99
    with torch.no_grad():
        output(model.train(), inputs)
    return model.eval()


def output(model, inputs):
    result = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    return getattr(result, "logits", result)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())
