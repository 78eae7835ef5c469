import io
import itertools
import sys

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from torch import nn

import maskgrad as mg
from maskgrad.core.selection import param_refs
from maskgrad.diagnostics.pictures import COLOURS, shares
from tests.storage.models import Everything, mask


@pytest.fixture(autouse=True)
def off_screen():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def image_of(axes):
    return np.asarray(axes.images[0].get_array())


def test_a_small_mask_is_drawn_element_by_element():
    layer = mg.prune(mg.freeze(nn.Linear(2, 2), mg.at[0]), mg.at[:, 1])
    chart, panel = mg.plot(layer).axes
    white = (1, 1, 1)
    expected = [[COLOURS["frozen"], white], [COLOURS["trainable"], white]]
    np.testing.assert_allclose(image_of(panel), expected, atol=1e-9)
    assert [bar.get_height() for bar in chart.patches] == [0.5, 0.25]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_pixels_are_block_averages(is_sparse):
    keep, layer = torch.rand(12, 20) < 0.3, nn.Linear(20, 12)
    layer = mg.SparseLinear.from_dense(layer, keep) if is_sparse else mg.prune(layer, keep=keep)
    expected = nn.functional.avg_pool2d(keep.double()[None], (3, 5))[0]
    torch.testing.assert_close(shares(param_refs(layer)[0], 4)[0], expected)


def test_one_connection_of_a_wide_sparse_layer_shows():
    image = image_of(mg.plot(mg.SparseLinear(10**5, 10**5, mg.at[0, -1])).axes[1])
    assert np.argwhere((image < 0.9).any(-1)).tolist() == [[0, image.shape[1] - 1]]


def test_one_trainable_row_of_a_large_table_shows():
    image = image_of(mg.plot(mg.train_only(nn.Embedding(50_000, 2), mg.at[-1])).axes[1])
    np.testing.assert_allclose(image[-2:, 0], [COLOURS["frozen"], COLOURS["trainable"]])


def test_captions_of_a_hundred_layers_neither_overlap_nor_leave_the_page():
    names = [f"encoder_layer_{number}_attention_output_dense" for number in range(100)]
    figure = mg.plot(nn.ModuleDict({name: nn.Linear(4, 4) for name in names}))
    boxes = [axes.title.get_window_extent() for axes in figure.axes[1:]]
    assert len(boxes) == 100
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_what_is_drawn_by_default_and_by_choice():
    def names(figure):
        return [axes.get_title().split()[1] for axes in figure.axes[1:]]

    model = mg.prune(mask(Everything()), {"norm.bias": mg.at[0]})
    usual = ["embed.weight", "norm.bias", "dense.weight", "sparse.values", "gated.weight"]
    assert names(mg.plot(model)) == usual
    assert names(mg.plot(model, params=["scale", "dense.*"])) == ["scale", usual[2], "dense.bias"]
    with pytest.raises(mg.MaskError, match="0 parameters to draw"):
        mg.plot(nn.ReLU())


def test_names_are_not_mathematics_and_an_empty_mask_draws():
    figure = mg.plot(mg.prune(nn.ModuleDict({r"$\x^$": nn.Linear(2, 2)}), {"*": True}))
    figure.savefig(io.BytesIO())
    assert r"$\x^$" in figure.axes[1].get_title() and (image_of(figure.axes[1]) == 1).all()


def test_without_matplotlib_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"maskgrad\[plot\]"):
        mg.plot(nn.Linear(2, 2))


def test_a_report_of_compress_is_drawn_as_what_each_weight_kept():
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    report = mg.compress(model, list(torch.randn(8, 16, 8)), keep_macs=0.5, steps=0)
    (axes,) = mg.plot(report).axes
    kept = [model[0].out_features / 32, model[2].in_features / 32]
    assert [bar.get_width() for bar in axes.patches] == kept and kept[0] <= 0.5
    assert [label.get_text() for label in axes.get_yticklabels()] == ["0", "2"]
    with pytest.raises(mg.MaskError, match="got a report"):
        mg.plot(report, params="0.weight")
