import html
import io
import re

import pytest
import torch
from rich.console import Console
from torch import nn

import maskgrad as mg
from tests.storage.models import Everything, mask, snapshot


def counts(summary):
    return {row.name: (row.total, row.trainable, row.frozen, row.pruned) for row in summary.rows}


def test_counts_against_those_made_by_hand():
    summary = mg.summary(mask(Everything()))
    assert counts(summary) == {
        "scale": (1, 1, 0, 0),
        "embed.weight": (24, 8, 16, 0),
        "norm.weight": (4, 4, 0, 0),
        "norm.bias": (4, 4, 0, 0),
        "dense.weight": (16, 6, 6, 4),
        "dense.bias": (4, 0, 4, 0),
        "sparse.values": (16, 5, 1, 10),
        "sparse.bias": (4, 4, 0, 0),
        "gated.weight": (16, 15, 0, 1),
        "gated.bias": (4, 4, 0, 0),
        "gated.gate_of_weight.scores": (16, 16, 0, 0),
    }
    assert (summary.total, summary.trainable, summary.frozen, summary.pruned) == (109, 67, 27, 15)
    assert [row.kind for row in summary.rows if row.kind] == ["tied", "sparse", "gated", "gate"]
    assert summary.density == (93 - 15 - summary.closed) / 93


def test_packing_changes_no_count():
    model = mask(Everything())
    before = mg.summary(model)
    after = mg.summary(mg.pack(model))
    assert (counts(after), after.closed) == (counts(before), before.closed)
    assert after.rows[1].kind == "packed, tied"


def test_closed_gates_are_counted_in_eval_mode_and_nothing_changes():
    layer = mg.prune(nn.Linear(10, 10, bias=False), mg.at[0])
    gate = mg.add_gates(layer, mg.gates.HardConcrete)["weight"]
    nn.init.normal_(gate.logits, std=5)
    before, random_state = snapshot(layer), torch.get_rng_state()
    row = mg.summary(layer).rows[0]
    assert gate.training and snapshot(layer) == before and torch.get_rng_state().equal(random_state)
    assert row.closed > 0 and row.density == int(layer.eval().weight.count_nonzero()) / 100


def test_names_stay_text():
    names = ["[bold]x[/bold]", "<script>&", "\x1b[31m\nred", ":smile:"]
    summary = mg.summary(nn.ParameterDict({name: torch.ones(1) for name in names}))
    page = io.StringIO()
    Console(file=page, width=120).print(summary)
    cells = [html.unescape(cell) for cell in re.findall(r"<td[^>]*>([^<]*)", summary._repr_html_())]
    for shown in (str(summary), page.getvalue(), cells):
        assert all((name if name.isprintable() else repr(name)) in shown for name in names)
        assert "\x1b" not in "".join(shown)
    assert "<script" not in summary._repr_html_()


def test_a_narrow_terminal_folds_names_and_loses_none():
    page = io.StringIO()
    Console(file=page, width=60).print(mg.summary(nn.ParameterDict({"q" * 70: torch.ones(9)})))
    assert page.getvalue().count("q") == 70 and max(map(len, page.getvalue().splitlines())) <= 60


def test_counts_do_not_fold_on_an_ordinary_terminal():
    page = io.StringIO()
    model = nn.ModuleDict(
        {"q" * 40: nn.Linear(10_000, 10_000, device="meta").requires_grad_(False)}
    )
    Console(file=page, width=80).print(mg.summary(model))
    assert "100,010,000" in page.getvalue()


def test_density_is_never_rounded_to_all_or_nothing():
    assert ">99.9%" in str(mg.summary(mg.prune(nn.Linear(100, 100), mg.at[0, 0])))
    assert "1e-08%" in str(mg.summary(mg.SparseLinear(10**5, 10**5, mg.at[0, 0], bias=False)))


def test_models_without_values():
    assert mg.summary(nn.ReLU()).density == 1 and "all" in str(mg.summary(nn.ReLU()))
    assert [row.kind for row in mg.summary(nn.LazyLinear(2)).rows] == ["lazy", "lazy"]
    assert mg.summary(mg.prune(nn.Linear(3, 2, device="meta"), mg.at[0])).pruned == 3
    with pytest.raises(mg.MaskError, match="expected a torch"):
        mg.summary(torch.ones(1))
