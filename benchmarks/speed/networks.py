"""The networks that are timed and that torch does not have."""

from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.branch = nn.Sequential(
            *_normed(inputs, outputs, 3, stride), nn.ReLU(True), *_normed(outputs, outputs, 3, 1)
        )
        is_same = inputs == outputs and stride == 1
        self.skip = nn.Sequential(*([] if is_same else _normed(inputs, outputs, 1, stride)))

    def forward(self, x):
        return self.branch(x).add_(self.skip(x)).relu_()


def resnet18():
    layers = [*_normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [Block(inputs, outputs, outputs // inputs), Block(outputs, outputs, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


def _normed(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet50():
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")


def distilbert():
    from transformers import AutoModel

    return AutoModel.from_pretrained("distilbert/distilbert-base-uncased")


def encoder(dropout):
    layer = nn.TransformerEncoderLayer(768, 12, 3072, dropout, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def decoder_stack():
    """Bare layers in bf16, whose weights are far larger than any cache."""
    layers = [nn.Linear(2048, 2048, bias=False) for _ in range(24)]
    for layer in layers:
        # So that the signal keeps its size through layers that are half pruned.
        nn.init.normal_(layer.weight, std=2048**-0.5)
    return nn.Sequential(*layers).bfloat16()


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)
