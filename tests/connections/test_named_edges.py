"""Sparse layers that know the names of their inputs and outputs."""

import copy
import io
import pickle

import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn

import maskgrad as mg
from tests.connections.helpers import listed

EDGES = [("b", "y", 1.0), ("a", "y", 2.0), ("Zoë", "x", 3.0)]
INPUTS = ["b", "unused", "Zoë", "a"]


def wiring(inputs=INPUTS, outputs=("y", "x")):
    frame = pd.DataFrame(EDGES, columns=["from", "to", "weight"])
    return mg.Connections.from_dataframe(frame).align(inputs=inputs, outputs=outputs)


@pytest.fixture
def layer():
    return mg.SparseLinear.from_connections(wiring(), bias=False)


def test_the_layer_computes_by_name(layer):
    data = pd.DataFrame({"a": [10.0], "Zoë": [100.0], "b": [1.0], "unused": [5.0]})
    output = layer(torch.tensor(data[layer.input_names].to_numpy(), dtype=torch.float32))
    assert dict(zip(layer.output_names, output[0].tolist(), strict=True)) == {"y": 21, "x": 300}
    assert sorted(listed(layer)) == sorted(EDGES)
    assert list(pd.DataFrame(layer.edges())) == ["input", "output", "weight"]


def test_ids_give_an_unnamed_layer_with_drawn_weights():
    c = mg.Connections(inputs=[2, 0], outputs=[1, 1])
    layer = mg.SparseLinear.from_connections(c, dtype=torch.bfloat16)
    assert (layer.in_features, layer.out_features, layer.input_names) == (3, 2, None)
    assert listed(layer) == [(0, 1, layer.values[0].item()), (2, 1, layer.values[1].item())]
    assert "names" not in layer.state_dict()


def test_edges_are_copies(layer):
    layer.edges()["weight"][:] = 0
    assert layer.values.tolist() == [1, 2, 3]


def test_values_that_overflow_are_refused():
    c = mg.Connections(inputs=[0], outputs=[0], values=[1e6])
    with pytest.raises(mg.MaskError, match="float16"):
        mg.SparseLinear.from_connections(c, dtype=torch.float16)


def test_every_constructor_keeps_the_names():
    assert mg.SparseLinear(4, 2, wiring()).input_names == INPUTS
    assert mg.SparseLinear.from_dense(nn.Linear(4, 2), keep=wiring()).input_names == INPUTS


def test_known_edges_stay_at_their_values(layer):
    # Their own axes are in another order than the layer's.
    known = mg.Connections(inputs=["Zoë", "a"], outputs=["x", "y"], values=[0.5, -0.25])
    mg.freeze(layer, where=known, value=known.values)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1, weight_decay=0.5)
    layer(torch.ones(1, 4)).sum().backward()
    optimizer.step()
    assert sorted(listed(layer)) == [("Zoë", "x", 0.5), ("a", "y", -0.25), ("b", "y", -0.5)]


def test_connections_of_the_same_shape_in_another_order_go_by_name(layer):
    other = mg.Connections(inputs=["b"], outputs=["y"]).align(INPUTS[::-1], ["x", "y"])
    mg.prune(nn.Sequential(layer), where={"0.weight": other})
    assert ("b", "y", 0.0) in listed(layer) and layer.values.count_nonzero() == 2


def test_one_edge_by_name(layer):
    mg.freeze(layer, where=layer.edge("a", "y"), value=7)
    assert ("a", "y", 7.0) in listed(layer)
    with pytest.raises(mg.MaskError, match="'a' -> 'x'"):
        layer.edge("a", "x")
    with pytest.raises(mg.MaskError, match="no place for"):
        layer.edge("y", "a")


def test_unknown_names_change_nothing(layer):
    with pytest.raises(mg.MaskError, match="'B'; there is 'b'"):
        mg.prune(layer, where=mg.Connections(inputs=["a", "B"], outputs=["y", "y"]))
    assert sorted(listed(layer)) == sorted(EDGES)


def test_an_id_that_is_also_a_name_is_refused():
    c = mg.Connections(inputs=[0, 1], outputs=[0, 0], values=[5, 6]).align(inputs=[1, 0])
    layer = mg.SparseLinear.from_connections(c)
    with pytest.raises(mg.MaskError, match="position or the name"):
        mg.prune(layer, where=mg.Connections(inputs=[1], outputs=[0]))
    mg.prune(layer, where=layer.edge(1, 0))
    assert listed(layer) == [(1, 0, 0.0), (0, 0, 5.0)]


def test_rewiring_goes_by_name(layer):
    layer.rewire(mg.Connections(inputs=["a", "b", "unused"], outputs=["y", "y", "x"]))
    assert listed(layer) == [("b", "y", 1.0), ("a", "y", 2.0), ("unused", "x", 0.0)]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_names_follow_copies(layer, clone):
    assert listed(clone(layer).double()) == listed(layer)


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("store", [through_torch, through_safetensors])
@pytest.mark.parametrize("assign", [False, True])
def test_names_follow_checkpoints(layer, store, assign):
    state = store(nn.Sequential(layer).state_dict())
    for connections in (wiring(), layer.to_dense().weight != 0):
        fresh = mg.SparseLinear(4, 2, connections, bias=False)
        nn.Sequential(fresh).load_state_dict(state, assign=assign)
        assert (listed(fresh), fresh.input_names) == (listed(layer), INPUTS)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (wiring(inputs=["b", "else", "Zoë", "a"]), "other inputs: got 'unused' at position 1"),
        (wiring(inputs=[*INPUTS, "more"]), "other inputs"),
        (wiring(outputs=["x", "y"]), "same outputs in another order"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_checkpoint_wired_to_other_names_changes_nothing(layer, other, message, strict):
    target = mg.SparseLinear(*other.shape[::-1], other, bias=False)
    before = listed(target)
    with pytest.raises(mg.MaskError, match=message):
        target.load_state_dict(layer.state_dict(), strict=strict)
    assert (listed(target), target.input_names) == (before, other.input_names)


def test_rewind_leaves_the_whole_model_unchanged(layer):
    other = mg.SparseLinear.from_connections(wiring(outputs=["x", "y"]), bias=False)
    model, saved = (nn.Sequential(nn.Linear(4, 4), last) for last in (layer, other))
    before = model[0].weight.clone()
    with pytest.raises(mg.MaskError, match="another order"):
        mg.rewind(model, saved.state_dict())
    assert model[0].weight.equal(before)


def test_a_checkpoint_without_names_loads_only_when_not_strict(layer):
    state = layer.state_dict()
    del state["names"]
    with pytest.raises(RuntimeError, match=r"Missing.*names"):
        layer.load_state_dict(state)
    assert layer.load_state_dict(state, strict=False).missing_keys == ["names"]


@pytest.mark.parametrize("saved", [torch.zeros(3), torch.tensor([*b"[1]"]), "text"])
def test_damaged_names_are_refused(layer, saved):
    with pytest.raises(mg.MaskError, match="damaged"):
        layer.load_state_dict({**layer.state_dict(), "names": saved})


def test_a_files_node_numbers_are_their_positions_in_a_dense_weight(read):
    ring = read("".join(f"{node} {(node + 1) % 12}\n" for node in range(12)))
    weight = mg.prune(nn.Linear(12, 12), keep=ring).weight
    assert weight.ne(0).equal(torch.eye(12, dtype=torch.bool).roll(1, 0))


@pytest.mark.parametrize(("kind", "gates"), [(nn.GRU, 3), (nn.LSTM, 4)])
def test_ids_do_not_wire_the_first_gate_alone(kind, gates):
    c, rnn = mg.Connections(inputs=[0, 1], outputs=[1, 2]), kind(2, 3)
    with pytest.raises(mg.MaskError, match=r"only the first gate.*range\(3\)"):
        mg.prune(rnn, keep={"weight_hh_l0": c})
    mg.prune(rnn, keep={"weight_hh_l0": c.align(inputs=range(3), outputs=range(3))})
    assert rnn.weight_hh_l0.count_nonzero() == 2 * gates


@pytest.mark.parametrize("only", [None, "trainable"])
def test_names_go_through_save_and_load(layer, only, tmp_path):
    path = tmp_path / "layer.safetensors"
    mg.save(layer, path, only=only)
    fresh = mg.SparseLinear(4, 2, wiring(), bias=False)
    mg.load(fresh, path)
    assert listed(fresh) == listed(layer)

    reordered = mg.SparseLinear(4, 2, wiring(INPUTS[::-1]), bias=False)
    before = listed(reordered)
    with pytest.raises(mg.MaskError, match="same inputs in another order"):
        mg.load(reordered, path)
    assert listed(reordered) == before

    unnamed = mg.SparseLinear(4, 2, mg.at[0, :3], bias=False)
    with mg.load(unnamed, path):
        assert listed(unnamed) == listed(layer)
    assert unnamed.input_names is None
