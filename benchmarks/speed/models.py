"""The main table: pruned, packed layers and whole models against dense ones.

Each function yields rows of `(case, speed-ups or a text, target)`.
"""

import gc
from functools import partial
from statistics import geometric_mean

import torch
from torch import nn

import maskgrad as mg
from benchmarks.speed import footprint, networks
from benchmarks.speed.comparing import (
    SpeedUp,
    compare,
    drawn_masks,
    forward_and_backward,
    inference,
    magnitude_masks,
    training,
)

DENSITIES = (0.2, 0.1, 0.05, 0.01)
TENTH = [drawn_masks(0.1)]
SGD, ADAMW = training(partial(torch.optim.SGD, momentum=0.9)), training(torch.optim.AdamW)
FUSED_ADAMW = training(partial(torch.optim.AdamW, fused=True))


def convolutions(settings):
    by_shape = [
        compare(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            torch.randn(32, channels, side, side),
            forward_and_backward,
            [drawn_masks(density) for density in DENSITIES],
            settings,
        )
        for channels, side in ((64, 56), (128, 28), (256, 14), (512, 7))
    ]
    for density, target, *found in zip(DENSITIES, (1.6, 2.6, 3.8, 7.5), *by_shape, strict=True):
        case = f"ResNet's four 3x3 convolutions at {density:.0%}, batch 32, forward and backward"
        yield case, _mean(found), target


def other_convolutions(settings):
    cases = {
        "1x1, 256→1024 on 14x14": (nn.Conv2d(256, 1024, 1), (14, 14)),
        "5x5, 64→128 on 28x28": (nn.Conv2d(64, 128, 5, padding=2), (28, 28)),
        "3x3 of stride 2, 128→256 on 28x28": (nn.Conv2d(128, 256, 3, 2, 1), (28, 28)),
        "3x3 of dilation 2, 128→128 on 28x28": (nn.Conv2d(128, 128, 3, 1, 2, 2), (28, 28)),
        "3x3, 97→131 on 23x37": (nn.Conv2d(97, 131, 3, padding=1), (23, 37)),
        "of 5 taps, 256→256 on 250 steps": (nn.Conv1d(256, 256, 5, padding=2), (250,)),
    }
    for name, (layer, size) in cases.items():
        x = torch.randn(16, layer.in_channels, *size)
        (found,) = compare(layer, x, forward_and_backward, TENTH, settings)
        yield f"Convolution {name}, batch 16, forward and backward", found, 2


def resnet18_training(settings):
    (found,) = compare(networks.resnet18(), torch.randn(16, 3, 128, 128), SGD, TENTH, settings)
    yield "ResNet-18, SGD step, batch 16 of 128x128", found, 1.5


def resnet18(settings):
    x = torch.randn(1, 3, 224, 224)
    (found,) = compare(networks.resnet18(), x, inference, TENTH, settings, compiles=True)
    yield "ResNet-18, inference, one 224x224 image", found, 1.7


def resnet50(settings):
    model, x = networks.resnet50(), torch.randn(1, 3, 224, 224)
    yield from _pretrained("ResNet-50, inference, one 224x224 image", model, x, 1.4, settings)
    masks = [magnitude_masks(0.1, "layer")]
    (found,) = compare(model, x, inference, masks, settings, packs=False)
    yield "ResNet-50, the same, pruned but not packed", found, 0.95


def distilbert(settings):
    model, x = networks.distilbert(), torch.randint(1000, 20000, (1, 128))
    yield from _pretrained("distilbert, inference, 128 tokens", model, x, 3, settings)


def _pretrained(case, model, x, target, settings):
    scopes = {"layer": "in each layer", "global": "over all layers"}
    masks = [magnitude_masks(0.1, scope) for scope in scopes]
    found = compare(model, x, inference, masks, settings, compiles=True)
    for words, speed_up in zip(scopes.values(), found, strict=True):
        yield f"{case}, by magnitude {words}", speed_up, target


def encoder(settings):
    for dropout in (0.0, 0.1):
        model, x = networks.encoder(dropout), torch.randn(4, 128, 768)
        (found,) = compare(model, x, ADAMW, TENTH, settings, tries_onednn=False)
        case = f"`nn.TransformerEncoder`, 768 wide, dropout {dropout}, AdamW step, 4x128 tokens"
        yield case, found, 3


def lstm(settings):
    model, x = nn.LSTM(1024, 1024), torch.randn(20, 16, 1024)
    (found,) = compare(model, x, FUSED_ADAMW, [drawn_masks(0.05)], settings)
    yield "`nn.LSTM(1024, 1024)` at 5%, fused AdamW step, 20 steps of batch 16", found, 3


def linear(settings):
    masks = [drawn_masks(density) for density in DENSITIES]
    x = torch.randn(512, 768)
    found = compare(nn.Linear(768, 3072), x, forward_and_backward, masks, settings)
    for density, speed_up, target in zip(DENSITIES, found, (2.4, 4.2, 6.5, 11), strict=True):
        yield f"Linear 768→3072 at {density:.0%}, batch 512, forward and backward", speed_up, target
    masks, x = [drawn_masks(0.05)], torch.randn(1, 300)
    (found,) = compare(nn.Linear(300, 300), x, forward_and_backward, masks, settings)
    yield "Linear 300→300 at 5%, batch 1, forward and backward", found, 1


def one_token(settings):
    before = _live_bytes()
    model, x = networks.decoder_stack(), torch.randn(1, 2048).bfloat16()

    def two_of_four(model):
        return mg.select(mg.scores.magnitude(model), pattern=(2, 4))

    (found,) = compare(model, x, inference, [two_of_four], settings, compiles=True)
    yield "24 bf16 layers of 2048x2048 at 2:4, one token", found, 1.5
    dense = sum(weight.nbytes for weight in model.parameters())
    torch.compiler.reset()
    inference(mg.pack(mg.prune(model, keep=two_of_four(model))), x.to(settings.device))()
    yield (
        "Their tensors' bytes, caches included",
        f"{(_live_bytes() - before) / dense:.2f} of dense",
        "at most 0.62",
    )


def _live_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter)]
    storages = [t.untyped_storage() for t in tensors if t.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def any_density(settings):
    cases = {
        "Linear 768→3072, batch 128": (nn.Linear(768, 3072), (128, 768)),
        "Linear 768→3072, batch 1": (nn.Linear(768, 3072), (1, 768)),
        "Linear 16→16, batch 8": (nn.Linear(16, 16), (8, 16)),
        "3x3 convolution, 128→128 on 28x28, batch 8": (
            nn.Conv2d(128, 128, 3, 1, 1),
            (8, 128, 28, 28),
        ),
        "Depthwise 3x3, 256 on 28x28, batch 8": (
            nn.Conv2d(256, 256, 3, 1, 1, groups=256),
            (8, 256, 28, 28),
        ),
        "`nn.LSTM(512, 512)`, 20 steps of batch 16": (nn.LSTM(512, 512), (20, 16, 512)),
        "`nn.GRU(64, 64)`, 20 steps of batch 16": (nn.GRU(64, 64), (20, 16, 64)),
        "Attention, 512 wide, 2x128 tokens": (networks.SelfAttention(512, 8), (2, 128, 512)),
    }
    densities = (0.1, 0.3, 0.6, 0.95)
    masks = [drawn_masks(density) for density in densities]
    for name, (layer, shape) in cases.items():
        found = [
            (speed_up.fastest, density, words, speed_up)
            for words, workload in (
                ("inference", inference),
                ("backward too", forward_and_backward),
            )
            for density, speed_up in zip(
                densities,
                compare(layer, torch.randn(shape), workload, masks, settings.hurried()),
                strict=True,
            )
        ]
        _, density, words, worst = min(found, key=lambda each: each[0])
        yield f"{name}: its worst density ({density:.0%}, {words})", worst, 0.9


def first_calls(settings):
    cold, cached = footprint.first_call("resnet50")
    yield "A packed ResNet-50's first call, compiling", f"{cold:.1f} s", "under 30 s"
    yield "The same in a later process", f"{cached:.1f} s", "under 2 s"


def _mean(found):
    fields = ([getattr(each, name) for each in found] for name in ("fastest", "plain", "dense_ms"))
    fastest, plain, dense_ms = map(geometric_mean, fields)
    return SpeedUp(fastest, plain, None, dense_ms)
