"""Each tool of the manual's table, run on one variant and checked against the plain twin."""

import importlib
import tempfile
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.utils import parametrizations, parametrize
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import maskgrad as mg
from tests.tools.kinds import (
    X,
    assert_same_function,
    assert_trains_as,
    build,
    loss_of,
    train,
    twin_of,
)

RECIPES = {}


def row(name):
    return lambda recipe: RECIPES.setdefault(name, recipe)


def replicas_of(model):
    """`replicate` as it is, with copies on the CPU in place of its broadcast."""
    module = importlib.import_module("torch.nn.parallel.replicate")

    def broadcast(tensors, devices, detach=False):
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    with mock.patch.object(module, "_broadcast_coalesced_reshape", broadcast):
        return module.replicate(model, [0, 1])


@contextmanager
def one_rank():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@row("`AveragedModel`")
def averaged_model(variant):
    for use_buffers in (False, True):
        averages = []
        for model in (build(variant), twin_of(variant)):
            average = AveragedModel(
                model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=use_buffers
            )
            for _ in range(3):
                average.update_parameters(train(model, steps=1))
            averages.append(average)
        assert_same_function(*averages)


@row("Lightning's `WeightAveraging`")
def lightning_weight_averaging(variant):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, weight_decay=0.1)

    models = build(variant), twin_of(variant)
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    for model in models:
        module, callbacks = Module(), [lightning.callbacks.WeightAveraging()]
        module.net = model
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=callbacks, **dict.fromkeys(quiet, False)
        )
        trainer.fit(module, torch.utils.data.DataLoader(X, batch_size=2))
    assert_same_function(*models)


@row("`torch.distributed.checkpoint`, loading in place")
def distributed_checkpoint(variant):
    fresh = build(variant, seed=1)
    with tempfile.TemporaryDirectory() as folder:
        dcp.save(build(variant).state_dict(), checkpoint_id=folder)
        dcp.load(fresh.state_dict(), checkpoint_id=folder)
    assert_trains_as(fresh, twin_of(variant))


@row("`get_model_state_dict`, `set_model_state_dict`")
def model_state_dict(variant):
    # These functions take the prefix of a wrapper off each key, and put it back.
    for wrap in (lambda model: model, lambda model: torch.compile(model, backend="eager")):
        fresh = build(variant, seed=1)
        set_model_state_dict(wrap(fresh), get_model_state_dict(wrap(build(variant))))
        assert_trains_as(fresh, twin_of(variant))


@row("`torch.func.functional_call`")
def functional_call(variant):
    source = build(variant)
    tensors = dict(source.named_parameters()) | dict(source.named_buffers())
    found = torch.func.functional_call(build(variant, seed=1), tensors, X)
    assert_close(found, twin_of(variant)(X))


@row("Accelerate's `cpu_offload`")
def offload(variant):
    accelerate = pytest.importorskip("accelerate")
    for offload_buffers in (False, True):
        model = accelerate.cpu_offload(build(variant), "cpu", offload_buffers=offload_buffers)
        for _ in range(2):
            assert_same_function(model, twin_of(variant))


@row("`nn.DataParallel`")
def data_parallel(variant):
    model = build(variant)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        sum(map(loss_of, replicas_of(model), X.chunk(2))).backward()
        optimizer.step()
    assert_same_function(model, train(twin_of(variant)))


@row("`fx.symbolic_trace`")
def symbolic_trace(variant):
    assert_trains_as(torch.fx.symbolic_trace(build(variant)), twin_of(variant))


@row("`torch.jit.trace`")
def jit_trace(variant):
    assert_trains_as(torch.jit.trace(build(variant), X[:2]), twin_of(variant))


@row("`parametrize` of the bias, and removing it")
def parametrized_bias(variant):
    models = build(variant), twin_of(variant)
    for model in models:
        parametrize.register_parametrization(model[0], "bias", nn.Tanh())
    assert_trains_as(*models)
    for model in models:
        parametrize.remove_parametrizations(model[0], "bias")
    assert_trains_as(*models)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@row("`parametrize` of the weight")
def parametrized_weight(variant):
    model, twin = build(variant), twin_of(variant)
    name = "values" if variant == "sparse" else "weight"
    parametrize.register_parametrization(model[0], name, Doubled())
    parametrize.register_parametrization(twin[0], "live", Doubled())
    twin[0].rest *= 2
    assert_trains_as(model, twin)


@row("`prepare_qat`")
def prepare_qat(variant):
    quantization = pytest.importorskip("torch.ao.quantization")
    model, twin = build(variant), twin_of(variant)
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)
    assert hasattr(model[0], "weight_fake_quant")
    assert_same_function(model, twin, atol=0.05, rtol=0)
    assert train(model)[0].weight[~twin[0].keep].equal(twin[0].rest[~twin[0].keep])


@row("`quantize_dynamic`")
def quantize_dynamic(variant):
    quantization = pytest.importorskip("torch.ao.quantization")
    model = quantization.quantize_dynamic(build(variant), {nn.Linear, mg.SparseLinear})
    assert model[0].weight().dtype == torch.qint8
    assert_same_function(model, twin_of(variant), atol=0.05, rtol=0)


@row("torchao's `quantize_`")
def torchao_quantize(variant):
    quantization = pytest.importorskip("torchao.quantization")
    model = build(variant)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    assert_same_function(model, twin_of(variant), atol=0.01, rtol=0)


@row("Opacus")
def opacus(variant):
    opacus = pytest.importorskip("opacus")
    model, twin = build(variant), twin_of(variant)
    private, optimizer, _ = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1.0),
        data_loader=torch.utils.data.DataLoader(X, batch_size=len(X)),
        noise_multiplier=0.0,
        max_grad_norm=0.5,
        poisson_sampling=False,
    )
    train(private, optimizer, steps=2)
    for _ in range(2):
        rows = [torch.autograd.grad(len(X) * loss_of(twin, x), [*twin.parameters()]) for x in X]
        for gradients in rows:
            scale = (0.5 / torch.nn.utils.get_total_norm(gradients)).clamp(max=1) / len(X)
            for parameter, gradient in zip(twin.parameters(), gradients, strict=True):
                parameter.data -= scale * gradient
    assert_same_function(model, twin)


def trains_as_its_twin(variant, make):
    models = build(variant), twin_of(variant)
    optimizers = [make([p for p in model.parameters() if p.requires_grad]) for model in models]
    assert_same_function(*map(train, models, optimizers))
    return models, optimizers


@row("Schedule-free optimizers")
def schedule_free(variant):
    def make(parameters):
        package = pytest.importorskip("schedulefree")
        optimizer = package.AdamWScheduleFree(parameters, lr=0.05, weight_decay=0.5)
        optimizer.train()
        return optimizer

    models, optimizers = trains_as_its_twin(variant, make)
    for optimizer in optimizers:
        optimizer.eval()
    assert_same_function(*models)


@row("MADGRAD")
def madgrad(variant):
    package = pytest.importorskip("madgrad")
    trains_as_its_twin(variant, lambda parameters: package.MADGRAD(parameters, weight_decay=0.5))


@row("torchao's low-bit Adam")
def low_bit_adam(variant):
    package = pytest.importorskip("torchao.optim")
    with torch.compiler.set_stance("force_eager"):
        trains_as_its_twin(variant, lambda p: package.AdamW8bit(p, lr=0.05, weight_decay=0.5))


@row("`ZeroRedundancyOptimizer`")
def zero_redundancy(variant):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with one_rank():
        trains_as_its_twin(
            variant, lambda p: ZeroRedundancyOptimizer(p, torch.optim.AdamW, weight_decay=0.5)
        )


@row("`weight_norm`")
def weight_norm(variant):
    model, twin = build(variant), twin_of(variant)
    parametrizations.weight_norm(model[0], "values" if variant == "sparse" else "weight", dim=None)
    assert_same_function(model, twin)
    weight = train(model)[0].dense_weight() if variant == "sparse" else model[0].weight
    assert_close(weight[~twin[0].keep], twin[0].rest[~twin[0].keep])
