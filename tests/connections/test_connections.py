"""Connections from memory, aligned, and as a selection on dense weights."""

import copy
import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import maskgrad as mg
from tests.connections.helpers import listed

EDGES = [("b", "y", 1.0), ("a", "y", 2.0), ("c", "x", 3.0)]


def connect(edges, **arguments):
    columns = dict(zip(("inputs", "outputs", "values"), zip(*edges, strict=True), strict=False))
    return mg.Connections(**columns, **arguments)


@pytest.mark.parametrize("convert", [list, iter, np.array, pd.Series, pd.Index, pd.Categorical])
def test_names_from_any_sequence(convert):
    c = mg.Connections(inputs=convert([*"bac"]), outputs=convert([*"yyx"]), values=[1, 2, 3])
    assert (listed(c), c.input_names, c.output_names) == (EDGES, [*"abc"], [*"xy"])
    assert {type(name) for name in c.input_names} == {str}


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor, pd.Series, pd.array])
def test_ids_from_any_sequence(convert):
    c = mg.Connections(inputs=convert([0, 0, 2]), outputs=convert([1, 3, 3]))
    assert (listed(c), c.shape, c.input_names) == ([(0, 1), (0, 3), (2, 3)], (4, 3), None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": "ab"}, "flat sequence"),
        ({"inputs": {"a", "b"}}, "ordered"),
        ({"inputs": np.zeros((2, 1), int)}, "flat sequence"),
        ({"inputs": [0]}, "1 entries and outputs has 2"),
        ({"inputs": [0, -1]}, r"inputs\[1\] is -1"),
        ({"inputs": [0, 2**70]}, r"inputs\[1\]"),
        ({"inputs": [0.0, 1.0]}, r"inputs\[0\] is 0.0"),
        ({"inputs": [True, False]}, r"inputs\[0\] is True"),
        ({"inputs": ["a", " "]}, r"inputs\[1\] is ' '"),
        ({"inputs": pd.Series(["a", None])}, r"inputs\[1\].*keep_default_na"),
        ({"inputs": pd.array([1, None])}, r"inputs\[1\]"),
        ({"inputs": [1, 1]}, "positions 0 and 1.*duplicates="),
        ({"values": [1.0]}, "each of the 2"),
        ({"values": [1j, 2]}, "real number"),
        ({"values": ["1", "x"]}, "real number"),
        ({"values": [1, float("nan")]}, r"values\[1\], of the edge 1 -> 0"),
        ({"duplicates": None}, "duplicates="),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.Connections(**{"inputs": [0, 1], "outputs": [0, 0], **arguments})


def test_duplicates_match_pandas():
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 6, (80, 3)), columns=[*"abw"])
    for duplicates in ("sum", "first"):
        expected = frame.groupby(["a", "b"], sort=False).w.agg(duplicates)
        c = mg.Connections(inputs=frame.a, outputs=frame.b, values=frame.w, duplicates=duplicates)
        assert listed(c) == [(*pair, value) for pair, value in expected.items()]


def test_huge_ids_are_not_mistaken_for_duplicates():
    assert len(mg.Connections(inputs=[0, 0, 2**32 - 1], outputs=[0, 2**32, 0])) == 3


def test_connections_share_nothing_with_the_caller():
    ids, values = np.array([0, 1]), torch.ones(2, dtype=torch.float64, requires_grad=True)
    c = mg.Connections(inputs=ids, outputs=["x", "y"], values=values)
    for shared in (ids, values.detach(), c.values, c.output_names, *c.edges().values()):
        shared[0] = 7
    for same in (c, copy.deepcopy(c), pickle.loads(pickle.dumps(c))):
        assert listed(same) == [(0, "x", 1.0), (1, "y", 1.0)]


def test_from_dataframe():
    frame = pd.DataFrame(EDGES, columns=["From", "To", "Weight"], index=[9, 3, 5])
    assert listed(mg.Connections.from_dataframe(frame.iloc[:, ::-1])) == EDGES
    assert listed(mg.Connections.from_dataframe(pd.DataFrame(connect(EDGES).edges()))) == EDGES
    frame.columns = ["gene", "set", "score"]
    assert listed(mg.Connections.from_dataframe(frame, "gene", 1, "score")) == EDGES
    with pytest.raises(mg.MaskError, match=r"'gene'.*inputs= and outputs="):
        mg.Connections.from_dataframe(frame)


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph, nx.MultiDiGraph])
def test_from_networkx_matches_its_adjacency_matrix(kind):
    graph = kind()
    graph.add_nodes_from([5, "alone", (0, 1)])
    graph.add_weighted_edges_from([(5, "a", 2), ("a", (0, 1), 3), (5, 5, 4), (5, "a", 1)])
    c = mg.Connections.from_networkx(graph, duplicates="sum")
    assert c.nodes == c.input_names == c.output_names == [5, "alone", "(0, 1)", "a"]
    weight = mg.freeze(torch.zeros(4, 4, requires_grad=True), where=c, value=c.values)
    assert weight.tolist() == nx.to_numpy_array(graph).T.tolist()


def test_a_graph_with_some_weights_missing():
    graph = nx.DiGraph([("a", "b", {"weight": 2}), ("b", "c", {})])
    with pytest.raises(mg.MaskError, match=r"'b' -> 'c'.*values=False"):
        mg.Connections.from_networkx(graph)
    assert mg.Connections.from_networkx(graph, values=False).values is None


def test_align_orders_the_axes_and_keeps_the_edges():
    c = connect(EDGES)
    aligned = c.align(inputs=pd.Index(["c", "unused", "a", "b"]), outputs=["y", "x"])
    assert (listed(aligned), aligned.shape, c.shape) == (EDGES, (2, 4), (2, 3))
    kept = mg.trainable(mg.prune(nn.Linear(4, 2), keep=aligned).weight)
    assert kept.int().tolist() == [[0, 0, 1, 1], [1, 0, 0, 0]]


def test_numbers_and_accents_match_however_they_are_held():
    assert connect([("7157", "x")]).align(inputs=[672, 7157]).input_names == [672, 7157]
    assert listed(connect([(7157, "x")]).align(inputs=["672", "7157"])) == [("7157", "x")]
    assert listed(connect([("e\u0301", "x")]).align(inputs=["\xe9"])) == [("\xe9", "x")]
    with pytest.raises(mg.MaskError, match="'007'"):
        connect([("007", "x")]).align(inputs=[7])


def test_missing_names_raise_or_are_reported():
    c = connect(EDGES)
    with pytest.raises(mg.MaskError, match=r"1 of 3 edges.*'c'; there is 'C '.*missing='drop'"):
        c.align(inputs=["a", "b", "C "])
    with pytest.warns(mg.MaskWarning, match=r"1 of 3 edges \(33.3%\).*'c'.*no edge: 1"):
        assert listed(c.align(inputs=["a", "b"], missing="drop")) == EDGES[:2]
    assert listed(c.align(inputs=[*"abc"], missing="drop")) == EDGES
    with pytest.raises(mg.MaskError, match="swapped"):
        c.align(inputs=["x", "y"], missing="drop")
    with pytest.raises(mg.MaskError, match="'a' twice, at positions 0 and 3"):
        c.align(inputs=[*"abca"])


@pytest.mark.parametrize(("kind", "gates"), [(nn.RNN, 1), (nn.GRU, 3), (nn.LSTM, 4)])
def test_a_position_means_one_node_on_both_axes_of_a_recurrent_net(kind, gates):
    c = connect([("a", "b", 1.0), ("b", "c", 2.0)])
    with pytest.raises(mg.MaskError, match=r"align\(inputs=c.nodes, outputs=c.nodes\)"):
        mg.prune(kind(1, 2), keep={"weight_hh_l0": c})
    c = c.align(inputs=c.nodes, outputs=c.nodes)
    net = mg.prune(kind(1, 3), keep={"weight_hh_l0": c})
    mg.freeze(net, where={"weight_hh_l0": c}, value=c.values)
    assert c.nodes == [*"abc"]
    assert net.weight_hh_l0.tolist() == [[0, 0, 0], [1, 0, 0], [0, 2, 0]] * gates


def test_an_edge_covers_a_whole_kernel():
    c = connect(EDGES)
    conv = mg.freeze(mg.prune(nn.Conv1d(3, 2, 3), keep=c), where=c, value=c.values)
    assert conv.weight.equal(torch.tensor([[0.0, 0, 3], [2, 1, 0]])[..., None].expand(2, 3, 3))


@pytest.mark.parametrize(
    ("edges", "shape", "message"),
    [
        (EDGES, (2, 4), r"3 inputs.*align\(inputs="),
        (EDGES, (6, 3), "2 outputs"),
        (EDGES, (6,), "outputs, inputs"),
        ([(3, 0)], (2, 3), "id 3 among their inputs"),
    ],
)
def test_a_weight_that_does_not_fit_is_refused(edges, shape, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.prune(torch.ones(shape, requires_grad=True), keep=connect(edges))
