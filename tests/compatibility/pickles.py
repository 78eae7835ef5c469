"""For each stored pickle, how a user goes on with what it holds."""

import operator
import tempfile

import pytest
import torch
from torch import nn

import maskgrad as mg
from tests.compatibility import models
from tests.compatibility.results import DATA, flat, numbers, optimizer_for, snapshot, trained_on


def run(stored):
    return trained_on(**stored)


def run_and_unpack(stored):
    return {**run(stored), "unpacked": snapshot(mg.unpack(stored["model"]), stored["x"])}


def run_and_bake(stored):
    return {**run(stored), "baked": snapshot(mg.bake(stored["model"]), stored["x"])}


def run_by_name(stored):
    layer = stored["model"]
    names = {"inputs": list(layer.input_names), "outputs": list(layer.output_names)}
    return {**run(stored), **names}


def run_with_bounds(stored):
    return {**run(stored), "bounds": mg.bounds(stored["model"])}


def units(stored):
    model, found = stored
    return {"macs": found.macs, "kept": found.select(mg.scores.magnitude(model), sparsity=0.4)}


def bare(stored):
    tensor, optimizer = stored
    (tensor * numbers(2, 3)).sum().backward()
    optimizer.step()
    return {"trainable": mg.trainable(tensor), "gradient": tensor.grad, "stepped": tensor}


def stale_optimizer(optimizer):
    with pytest.raises(mg.MaskError, match="was packed") as refusal:
        optimizer.step()
    return {"refusal": refusal.type.__name__}


def lone_parameter(parameter):
    """Its masks stayed with its module, and it takes new ones."""
    result = flat({"values": parameter, "trainable": mg.trainable(parameter)})
    mg.freeze(parameter, mg.at[1])
    parameter.sum().backward()
    optimizer_for([parameter]).step()
    return {**result, "stepped": parameter}


def masks(stored):
    assert all(isinstance(pair, mg.Masks) for pair in stored.values())
    model = models.mlp()
    mg.set_masks(model, stored)
    return {"stored": stored, "set": mg.masks(model)}


def indices(stored):
    at, *others = stored
    return tuple(
        (repr(index), mg.trainable(mg.freeze(nn.Parameter(torch.ones(3, 4)), index)))
        for index in (at[0], *others)
    )


def connections(stored):
    assert all(isinstance(edges, mg.Connections) for edges in stored)
    named, numbered = stored
    layer = mg.SparseLinear.from_connections(named.align(inputs=["é", "c", "b", "a"]))
    return {
        "names": (list(named.input_names), list(named.output_names), list(named.nodes)),
        "shape": named.shape,
        "values": named.values.tolist(),
        "aligned": layer.indices(),
        "numbered": mg.SparseLinear(4, 3, numbered).indices(),
    }


def gates(stored):
    model, mapping = stored
    assert mapping["0.weight"] is model[0].gate_of_weight
    return {"names": list(mapping), "parameters": tuple(mapping.parameters())}


def summary(stored):
    counts = ("total", "trainable", "frozen", "pruned", "closed")
    assert all(row.name in repr(stored) for row in stored.rows)
    return {
        "sums": operator.attrgetter(*counts, "density")(stored),
        "rows": tuple(map(operator.attrgetter("name", "kind", *counts), stored.rows)),
    }


def report(stored):
    assert all(finding.code in repr(stored) for finding in stored.findings)
    fields = operator.attrgetter("code", "name", "message", "fix")
    norms = operator.attrgetter("kept", "masked", "kept_norm", "masked_norm")
    return {
        "ok": stored.ok,
        "findings": tuple(map(fields, stored.findings)),
        "output": norms(stored.output),
    }


def errors(stored):
    assert [type(error) for error in stored] == [mg.MaskError, mg.MaskWarning]
    return tuple(map(str, stored))


def load_handle(stored):
    """A copy of a handle never could undo, but it must not spoil the pickle that it is in."""
    return {"handle": repr(stored.pop("handle")), **run(stored)}


def scores(stored):
    return {"scores": stored, "kept": mg.select(stored, pattern=(2, 4))}


def pattern(stored):
    return {"product": mg.kernels.linear(models.X, numbers(len(stored)), stored)}


def functions(stored):
    """As in a `functools.partial` that a model or a configuration holds."""
    for name, function in stored.items():
        assert function is operator.attrgetter(name)(mg), name
    return {"names": list(stored)}


def lightning_callback(stored):
    from tests.compatibility.trainers import fit_with_lightning

    net = models.mlp()
    fit_with_lightning(net, stored, DATA / "0.1" / "lightning.ckpt")
    return snapshot(net, models.X)


def transformers_callback(stored):
    from tests.compatibility.trainers import fit_with_transformers

    with tempfile.TemporaryDirectory() as folder:
        return fit_with_transformers(folder, stored, DATA / "0.1" / "transformers")


USES = {
    **dict.fromkeys(["masked", "tied", "sparse", "sparse_embedding", "inside_masked"], run),
    **dict.fromkeys(["gradual", "set", "rigl", "rigl_model", "resuming"], run),
    **dict.fromkeys(["packed", "packed_gated", "packed_sparse", "packed_tied"], run_and_unpack),
    **dict.fromkeys(["packed_conv1d", "packed_embedding"], run_and_unpack),
    **dict.fromkeys(["packed_convolution", "packed_lstm"], run_and_unpack),
    **dict.fromkeys(["packed_bitmap", "packed_attention", "packed_image"], run_and_unpack),
    **dict.fromkeys(["statistics", "shrunk", "adapted", *models.LATER_SCHEDULES], run),
    **dict.fromkeys(["bounded", "bounded_sparse"], run_with_bounds),
    "units": units,
    "gated": run_and_bake,
    "named": run_by_name,
    "bare": bare,
    "stale_optimizer": stale_optimizer,
    "lone_parameter": lone_parameter,
    "masks": masks,
    "indices": indices,
    "connections": connections,
    "gates": gates,
    "summary": summary,
    "report": report,
    "errors": errors,
    "load_handle": load_handle,
    "scores": scores,
    "pattern": pattern,
    "functions": functions,
    "lightning_callback": lightning_callback,
    "transformers_callback": transformers_callback,
}
