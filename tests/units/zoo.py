"""Model families of five libraries, with small configs and random weights.

Each has a function that builds it and one that draws inputs, in either of two shapes.
"""

# A table reads best with one family to a line or two.
# ruff: noqa: E501

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from maskgrad.core.running import call_model, output_tensors


@dataclass
class Family:
    library: str
    make: Callable[[], nn.Module]
    draw: Callable[[int], object]

    def build(self):
        """In `eval()`, with no bias, scale or statistic at a value that would hide a mistake."""
        torch.manual_seed(0)
        model = self.make()
        with torch.no_grad():
            for name, tensor in model.named_parameters():
                if tensor.squeeze().ndim <= 1:
                    is_scale = "bias" not in name and "token" not in name
                    tensor.uniform_(0.5, 1.5) if is_scale else tensor.normal_(0.05, 0.1)
                else:
                    tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor[0].numel() else 1)
        return model.eval()


def outputs(model, inputs):
    return [x for x in output_tensors(call_model(model, inputs)) if x.is_floating_point()]


def counted_macs(model, inputs):
    """By torch's counter, with the kernels that it knows."""
    if is_mixture := any("experts" in name for name, _ in model.named_parameters()):
        kernel, model.config._experts_implementation = model.config._experts_implementation, "eager"
    plain = torch.backends.mkldnn.flags(False, allow_tf32=None)
    with sdpa_kernel(SDPBackend.MATH), plain, FlopCounterMode(display=False) as counter:
        outputs(model, inputs)
    if is_mixture:
        model.config._experts_implementation = kernel
    return counter.get_total_flops() // 2


def images(side, other_side=None):
    return lambda n: torch.randn(1 + n, 3, *[other_side if n and other_side else side] * 2)


def text(n):
    mask = torch.ones(2 + n, 9 + 3 * n, dtype=torch.long)
    mask[1:, -2:] = 0
    return {"input_ids": torch.randint(3, 40, mask.shape), "attention_mask": mask}


def translation(n):
    return text(n) | {"decoder_input_ids": torch.randint(3, 40, (2 + n, 5 + n))}


def hugging_face(name, draw, **options):
    def make():
        model = getattr(importlib.import_module("transformers"), name)
        return model(model.config_class(**options))

    return Family("transformers", make, draw)


def diffusers(name, draw, **options):
    return Family(
        "diffusers", lambda: getattr(importlib.import_module("diffusers"), name)(**options), draw
    )


def timm(name, draw, **options):
    make = lambda: importlib.import_module("timm").create_model(name, num_classes=10, **options)  # noqa: E731
    return Family("timm", make, draw)


def torchvision(name, draw, wrap=lambda model: model, **options):
    make = lambda: wrap(importlib.import_module("torchvision").models.get_model(name, **options))  # noqa: E731
    return Family("torchvision", make, draw)


class DenseDetector(nn.Module):
    """A detector without its choice of boxes, which rounding would change among random scores."""

    def __init__(self, detector):
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, x):
        return self.head(list(self.backbone(x).values()))


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.embedding = nn.Embedding(40, 24)
        self.layers = kind(24, 32, 2, batch_first=True, **options)
        width = options.get("proj_size", 32) * (1 + options.get("bidirectional", False))
        self.head = nn.Linear(width, 5)

    def forward(self, input_ids, attention_mask):
        lengths = attention_mask.sum(1)
        x = nn.utils.rnn.pack_padded_sequence(self.embedding(input_ids), lengths, True, False)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.layers(x)[0], True)[0])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(40, 32), nn.Linear(32, 5)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2
        )

    def forward(self, input_ids, attention_mask):
        x = self.encoder(self.embedding(input_ids), src_key_padding_mask=attention_mask == 0)
        return self.head(x[:, 0])


def swin_of_torchvision():
    models = importlib.import_module("torchvision").models
    return models.SwinTransformer([4, 4], 32, [2, 2], [4, 8], [4, 4], num_classes=10)


def resnext_of_torchvision():
    resnet = importlib.import_module("torchvision").models.resnet
    return resnet.ResNet(resnet.Bottleneck, [1] * 4, 10, groups=8, width_per_group=4)


def vit_of_torchvision():
    return importlib.import_module("torchvision").models.VisionTransformer(32, 8, 2, 4, 32, 64)


def latents(n, **more):
    return {"sample": torch.randn(1 + n, 4, 8 + 8 * n, 8), "timestep": torch.tensor([3])} | more


TOKENS = {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
WIDTHS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8}
BLOCKS = WIDTHS | {"intermediate_size": 128}
BERT, LLAMA = BLOCKS | TOKENS, BLOCKS | TOKENS | {"num_key_value_heads": 2}
VIT = BLOCKS | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {"d_model": 64} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 8, "ffn_dim": 128}.items()
}
STAGES = {"hidden_sizes": [32, 64], "depths": [2, 1]}
UNET = {"block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8}
NO_WEIGHTS = {"weights_backbone": None, "num_classes": 4}
causal = partial(hugging_face, draw=text)

ZOO = {
    "torch encoder": Family("torch", Encoder, text),
    "torch transformer": Family(
        "torch",
        lambda: nn.Transformer(32, 8, 2, 2, 64, batch_first=True),
        lambda n: (torch.randn(2 + n, 7 + n, 32), torch.randn(2 + n, 5, 32)),
    ),
    "lstm": Family("torch", lambda: Recurrent(nn.LSTM, bidirectional=True), text),
    "projected lstm": Family("torch", lambda: Recurrent(nn.LSTM, proj_size=16), text),
    "gru": Family("torch", lambda: Recurrent(nn.GRU), text),
    "bert": hugging_face("BertForMaskedLM", text, **BERT),
    "roberta": hugging_face("RobertaForSequenceClassification", text, **BERT),
    "distilbert": hugging_face(
        "DistilBertForSequenceClassification", text, dim=64, n_layers=2, n_heads=8, hidden_dim=128, **TOKENS
    ),
    "albert": hugging_face("AlbertForSequenceClassification", text, embedding_size=16, **BERT),
    "deberta": hugging_face(
        "DebertaV2ForTokenClassification", text, relative_attention=True, position_buckets=8,
        pos_att_type=["p2c", "c2p"], max_position_embeddings=32, **BERT,
    ),
    "modernbert": hugging_face(
        "ModernBertForSequenceClassification", text, cls_token_id=1, sep_token_id=2, **BERT
    ),
    "gpt2": causal("GPT2LMHeadModel", n_embd=64, n_layer=2, n_head=8, n_positions=32, **TOKENS),
    "gpt-neox": causal("GPTNeoXForCausalLM", **BERT),
    "opt": causal("OPTForCausalLM", ffn_dim=128, word_embed_proj_dim=64, **WIDTHS, **TOKENS),
    "bloom": causal("BloomForCausalLM", hidden_size=64, n_layer=2, n_head=8, **TOKENS),
    "falcon": causal("FalconForCausalLM", **WIDTHS, **TOKENS),
    "llama": causal("LlamaForCausalLM", **LLAMA),
    "qwen3": causal("Qwen3ForCausalLM", head_dim=8, **LLAMA),
    "gemma2": causal("Gemma2ForCausalLM", head_dim=8, sliding_window=4, **LLAMA),
    "gemma, one key": causal("GemmaForCausalLM", head_dim=8, **LLAMA | {"num_key_value_heads": 1}),
    "phi3": causal("Phi3ForCausalLM", **LLAMA),
    "mixtral": causal("MixtralForCausalLM", num_local_experts=4, **LLAMA),
    "qwen2-moe": causal(
        "Qwen2MoeForCausalLM", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64,
        shared_expert_intermediate_size=64, **LLAMA,
    ),
    "t5": hugging_face(
        "T5ForConditionalGeneration", translation, d_model=64, d_kv=8, d_ff=128, num_layers=2,
        num_heads=8, decoder_start_token_id=0, vocab_size=40,
    ),
    "bart": hugging_face("BartForConditionalGeneration", translation, **SEQ2SEQ, **TOKENS),
    "whisper": hugging_face(
        "WhisperForConditionalGeneration",
        lambda n: {
            "input_features": torch.randn(1 + n, 8, 32),
            "decoder_input_ids": torch.randint(3, 40, (1 + n, 5 + n)),
        },
        num_mel_bins=8, max_source_positions=16, decoder_start_token_id=1,
        begin_suppress_tokens=None, **SEQ2SEQ, **TOKENS,
    ),
    "wav2vec2": hugging_face(
        "Wav2Vec2ForCTC", lambda n: torch.randn(1 + n, 600 + 80 * n), conv_dim=[32, 32],
        conv_stride=[5, 4], conv_kernel=[10, 4], num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=4, **BERT,
    ),
    "vit": hugging_face("ViTForImageClassification", images(32), **VIT),
    "beit": hugging_face("BeitForImageClassification", images(32), use_relative_position_bias=True, **VIT),
    "dinov2": hugging_face("Dinov2ForImageClassification", images(32, 48), image_size=32, patch_size=8, **WIDTHS),
    "swin": hugging_face(
        "SwinForImageClassification", images(64, 96), image_size=64, embed_dim=32, depths=[2, 2],
        num_heads=[4, 8], window_size=4,
    ),
    "clip": hugging_face(
        "CLIPModel", lambda n: text(n) | {"pixel_values": torch.randn(2, 3, 32, 32)},
        text_config=BERT, vision_config=VIT, projection_dim=16,
    ),
    "resnet": hugging_face("ResNetForImageClassification", images(32, 48), embedding_size=16, **STAGES),
    "convnext v2": hugging_face("ConvNextV2ForImageClassification", images(32, 48), num_stages=2, **STAGES),
    "segformer": hugging_face(
        "SegformerForSemanticSegmentation", images(32, 64), num_encoder_blocks=2, sr_ratios=[2, 1],
        patch_sizes=[7, 3], strides=[4, 2], num_attention_heads=[4, 8], mlp_ratios=[4, 4],
        decoder_hidden_size=32, **STAGES,
    ),
    "yolos": hugging_face(
        "YolosForObjectDetection", images(32, 48), num_detection_tokens=5, **VIT | {"image_size": [32, 32]}
    ),
    "unet": diffusers(
        "UNet2DModel", latents, in_channels=4, out_channels=4, **UNET,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ),
    "conditional unet": diffusers(
        "UNet2DConditionModel", lambda n: latents(n, encoder_hidden_states=torch.randn(1 + n, 5, 16)),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), cross_attention_dim=16, attention_head_dim=4, **UNET,
    ),
    "autoencoder": diffusers(
        "AutoencoderKL", images(16, 24), down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2, **UNET,
    ),
    "dit": diffusers(
        "DiTTransformer2DModel",
        lambda n: (torch.randn(1 + n, 4, 16, 16), torch.arange(1 + n), torch.arange(1 + n)),
        num_attention_heads=8, attention_head_dim=8, num_layers=2, sample_size=16, num_embeds_ada_norm=10,
    ),
    "torchvision resnext": Family("torchvision", resnext_of_torchvision, images(32, 64)),
    "torchvision mobilenet v3": torchvision("mobilenet_v3_small", images(32, 64)),
    "torchvision squeezenet": torchvision("squeezenet1_1", images(48, 64), num_classes=10),
    "torchvision regnet": torchvision("regnet_y_400mf", images(32, 64)),
    "torchvision vit": Family("torchvision", vit_of_torchvision, images(32)),
    "torchvision swin": Family("torchvision", swin_of_torchvision, images(32, 64)),
    "torchvision lraspp": torchvision("lraspp_mobilenet_v3_large", images(32, 64), **NO_WEIGHTS),
    "torchvision fcos": torchvision("fcos_resnet50_fpn", images(64, 96), DenseDetector, **NO_WEIGHTS),
    "timm efficientnet": timm("test_efficientnet", images(32, 64)),
    "timm convnext": timm("convnextv2_atto", images(32, 64)),
    "timm vit": timm("vit_tiny_patch16_224", images(32), img_size=32, depth=2, num_heads=6),
    "timm beit": timm("beit_base_patch16_224", images(32), img_size=32, embed_dim=64, depth=2, num_heads=8),
    "timm swin": timm(
        "swin_tiny_patch4_window7_224", images(32), img_size=32, window_size=4, embed_dim=32,
        depths=(2, 2), num_heads=(4, 8),
    ),
    "timm mixer": timm("mixer_s16_224", images(64), img_size=64),
    "timm poolformer": timm("poolformer_s12", images(32, 64)),
    "timm densenet": timm("densenet121", images(32, 64), block_config=(2, 2)),
}  # fmt: skip
