"""No false alarms on real architectures, however they are masked."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskgrad as mg
from tests.diagnostics.models import Net, X, audit, found, mse

transformers = pytest.importorskip("transformers")
TOKENS = torch.arange(24).view(4, 6) % 17
PRESENT = torch.arange(6) < torch.tensor([[6], [4], [2], [5]])
LABELS = torch.tensor([0, 1, 1, 0])


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])
    model, images = transformers.ResNetForImageClassification(config), torch.randn(4, 3, 32, 32)
    return model, lambda: model(images, labels=LABELS).loss


def distilbert(attention="sdpa"):
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=16, hidden_dim=32, n_layers=2, n_heads=2, attn_implementation=attention
    )
    model = transformers.DistilBertForSequenceClassification(config)
    return model, lambda: model(TOKENS, attention_mask=PRESENT.long(), labels=LABELS).loss


def lstm():
    model = nn.ModuleList(
        [nn.Embedding(20, 8), nn.LSTM(8, 8, 2, batch_first=True, dropout=0.1), nn.Linear(8, 20)]
    )
    model[2].weight = model[0].weight

    def loss():
        logits = model[2](model[1](model[0](TOKENS))[0])
        return mg.masked_loss(F.cross_entropy, logits, TOKENS, keep=PRESENT, class_dim=-1)

    return model, loss


def transformer():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(4, 6, 8)
    causal = nn.Transformer.generate_square_subsequent_mask(6)
    return model, lambda: mse(model(x, causal), x)


def half(model):
    return {name: torch.rand_like(p) < 0.5 for name, p in model.named_parameters() if p.ndim > 1}


MASKINGS = {
    "plain": lambda model: None,
    "frozen": lambda model: mg.freeze(model, half(model)),
    "pruned": lambda model: mg.prune(model, half(model)),
    "train_only": lambda model: mg.train_only(model, half(model)),
    "packed": lambda model: mg.pack(mg.freeze(model, half(model))),
    "hard concrete": lambda model: mg.add_gates(model, mg.gates.HardConcrete),
    "supermask": lambda model: mg.add_gates(mg.freeze(model), mg.gates.TopK),
}


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("build", [resnet, distilbert, lstm, transformer])
def test_a_healthy_step_has_no_findings(build, masking):
    model, loss = build()
    MASKINGS[masking](model)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        assert found(mg.audit(model, loss, optimizer)) == []
        loss().backward()
        optimizer.step()


def test_a_fault_deep_in_a_real_model_is_named():
    model, loss = distilbert("eager")
    assert mg.audit(model, loss).ok
    layer = model.distilbert.transformer.layer[1]
    layer.ffn.lin1.register_forward_hook(lambda module, inputs, output: output.log())
    assert found(mg.audit(model, loss)) == [
        ("non-finite", "distilbert.transformer.layer.1.ffn.lin1")
    ]


def test_fresh_lora_adapters():
    peft = pytest.importorskip("peft")
    model, loss = distilbert()
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["q_lin", "v_lin"]), model)
    loss().backward()
    assert not any(p.grad.any() for name, p in model.named_parameters() if "lora_A" in name)
    assert found(mg.audit(model, loss, torch.optim.AdamW(model.parameters()))) == []


def test_zero_initialised_residual_gains_behind_a_zero_head():
    model, loss = resnet()
    for name, parameter in model.named_parameters():
        if name.endswith(("layer.2.normalization.weight", "classifier.1.weight")):
            nn.init.zeros_(parameter)
    assert found(mg.audit(model, loss)) == []


def test_a_bias_that_a_softmax_cancels_exactly():
    scorer = nn.Linear(1, 1)
    x = torch.tensor([[1.0], [-1.0]])
    nn.init.zeros_(scorer.weight)

    def loss():
        return (scorer(x).softmax(0) * x).sum()

    assert not torch.autograd.grad(loss(), scorer.bias)[0].any()
    assert mg.audit(scorer, loss).ok


def test_a_layer_that_chance_skips_and_a_gate_that_chance_closes():
    draws = []

    def between(h):
        draws.append(torch.rand(()).item())
        return h if len(draws) == 1 else model.extra(h) * (len(draws) > 2)

    model = Net(between)
    model.extra = nn.Linear(5, 5)
    assert audit(model).ok and len(draws) == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_autocast(reentrant):
    model = Net()

    @torch.autocast("cpu", torch.bfloat16)
    def loss():
        return mse(checkpoint(model.head, model.body(X), use_reentrant=reentrant))

    assert mg.audit(model, loss, torch.optim.AdamW(model.parameters())).ok


def test_sparse_layers_and_sparse_gradients():
    model = nn.Sequential(
        mg.SparseEmbedding(20, (8,), keep=torch.rand(20, 8) < 0.6),
        mg.SparseLinear(8, 8, torch.rand(8, 8) < 0.4),
        nn.ReLU(),
    )
    table = mg.freeze(nn.Embedding(20, 8, sparse=True), mg.at[0])
    optimizers = [torch.optim.AdamW(model.parameters()), torch.optim.SparseAdam(table.parameters())]
    both = nn.ModuleList([model, table])
    assert found(mg.audit(both, lambda: mse(model(TOKENS), table(TOKENS)), optimizers)) == []


def test_a_differentiable_mask_and_a_gradient_penalty():
    model, mask, x = Net(), torch.rand(5, 4, requires_grad=True), X.clone().requires_grad_()

    def loss():
        with mg.masked(model, {"body.weight": mask}):
            fit = mse(model(x))
        return fit + torch.autograd.grad(fit, x, create_graph=True)[0].square().sum()

    assert mg.audit(model, loss, torch.optim.AdamW([*model.parameters(), mask])).ok
    assert mask.grad is None and x.grad is None


def test_a_compiled_model_is_seen_through():
    model = torch.compile(Net(lambda h: h.detach()), backend="eager", fullgraph=True)
    model(X)
    assert "cut after _orig_mod.body" in audit(model).findings[0].message
