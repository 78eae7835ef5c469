"""Groups as handles, and the heads and hidden units of torch's own layers."""

import copy
import pickle

import pytest
import torch
from torch import nn

import maskgrad as mg
from tests.units.models import llama, settled, tokens
from tests.units.test_shrink import X, mlp
from tests.units.zoo import ZOO, counted_macs, outputs


@pytest.mark.parametrize("name", ["llama", "mixtral", "lstm", "swin"])
def test_slices_and_costs_are_those_of_the_masks(name):
    model, example = ZOO[name].build(), ZOO[name].draw(0)
    units = mg.Units(model, example)
    for group in units.groups:
        stays = units.best(group, torch.randn(group.size), group.counts[-2])
        expected = {
            key: torch.ones(p.shape, dtype=torch.bool) for key, p in model.named_parameters()
        }
        for part in group.slices:
            mask = expected[part.param]
            by_index = torch.ones(part.blocks * mask.shape[part.axis], dtype=torch.bool)
            by_index[part.indices] = False
            by_index[part.indices[stays[part.units]]] = True
            for block, row in zip(
                mask.chunk(part.blocks), by_index.chunk(part.blocks), strict=True
            ):
                block.movedim(part.axis, -1).logical_and_(row)
        assert all(mask.equal(expected[key]) for key, mask in units.masks({group: stays}).items())
        if name == "swin":
            saved = units.macs - units.macs_of({group: stays})
            assert saved == pytest.approx(group.macs * int((~stays).sum()), rel=0.03)


def test_select_takes_one_score_for_each_unit():
    model = mlp()
    units = mg.Units(model, X)
    masks = units.select({"0.weight": torch.tensor([0.0, 5, 1, 6, 2, 7, 3, 8])}, 0.5)
    assert masks["0.bias"].tolist() == [0, 1] * 4 and masks["2.bias"].all()
    scores = mg.scores.random(model)
    by_unit, by_element = (units.select(s, 0.5) for s in (units.unit_scores(scores), scores))
    assert all(mask.equal(by_element[name]) for name, mask in by_unit.items())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda u: u.select({"0.weight": torch.ones(7)}, 0.5), r"\(7,\), expected \(8,\)"),
        (lambda u: u.select({u.left_alone[0]: torch.ones(2)}, 0.5), "4.weight: its scores"),
        (lambda u: u.masks({"0.weight": torch.zeros(8, dtype=torch.bool)}), "these 0 units"),
        (lambda u: u.masks({"0.weight": torch.ones(8)}), "expected 8 bools"),
        (lambda u: u.masks({"4.weight": torch.ones(2).bool()}), "one of units.groups"),
        (lambda u: u.best("0.weight", torch.ones(8), 9), "count: got 9"),
        (lambda u: mg.Units(mlp(), X, kinds=["neurons"]), "kinds: got"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(mg.MaskError, match=message):
        call(mg.Units(mlp(), X))


def test_masks_are_stored_as_plain_data(tmp_path):
    masks = mg.Units(model := mlp(), X).select(mg.scores.magnitude(model), 0.5)
    torch.save(masks, tmp_path / "masks.pt")
    torch.testing.assert_close(dict(torch.load(tmp_path / "masks.pt")), dict(masks))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("stay", "keys"), [([1, 0, 0, 1], 2), ([0, 0, 1, 1], 1), ([0, 1, 0, 0], 1)]
)
def test_query_heads_go_under_a_shared_key(attention, stay, keys):
    model, example, other = settled(llama(attn_implementation=attention)), tokens(), tokens(3)
    masks = mg.Units(model, example).masks(
        {"model.layers.0.self_attn.q_proj.weight": torch.tensor(stay).bool()}
    )
    twin = copy.deepcopy(model)
    twin.model.layers[0].self_attn.o_proj.weight.data *= torch.tensor(stay).repeat_interleave(4)
    mg.shrink(mg.prune(model, keep=masks), example)
    torch.testing.assert_close(outputs(model, other), outputs(twin, other))
    layer = model.model.layers[0].self_attn
    assert (layer.q_proj.out_features, layer.k_proj.out_features) == (4 * sum(stay), 4 * keys)


class Attending(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(12, 3, **options)

    def forward(self, query, key, **options):
        return self.attention(query, key, key, **options)[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 5, "vdim": 5},
        {"add_bias_kv": True, "add_zero_attn": True},
    ],
)
def test_the_heads_of_torchs_attention(options):
    model = settled(Attending(**options))
    query, key = torch.randn(4, 4, 12), torch.randn(4, 4, options.get("kdim", 12))
    units, twin = mg.Units(model, (query, key)), copy.deepcopy(model)
    twin.attention.out_proj.weight.data[:, 4:8] = 0
    mg.prune(model, keep=units.select({units.groups[0]: torch.tensor([1.0, 0, 1])}, 1 / 3))
    small = pickle.loads(pickle.dumps(mg.shrink(model, (query, key))))
    assert small.attention.num_heads == 2
    assert counted_macs(small, (query, key)) == mg.Units(small, (query, key)).macs
    causal, padding = torch.ones(4, 4).triu(1).bool(), torch.arange(4) > torch.arange(4)[:, None]
    for given in (
        {},
        {"attn_mask": causal, "key_padding_mask": padding},
        {"attn_mask": torch.randn(4, 4)},
    ):
        for weights in (True, False):
            found, expected = (m(query, key, need_weights=weights, **given) for m in (small, twin))
            torch.testing.assert_close(found, expected)
    torch.testing.assert_close(small(query[0], key[0]), twin(query[0], key[0]))


def test_heads_stay_if_their_averaged_weights_are_returned():
    x = torch.randn(2, 3, 12)
    assert not mg.Units(nn.MultiheadAttention(12, 3), (x, x, x)).groups


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.RNN, nn.LSTM])
def test_a_state_that_is_passed_on(kind):
    class Looping(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = kind(4, 6), nn.Linear(6, 2)

        def forward(self, x):
            state, is_cell = None, isinstance(self.cell, nn.RNNCellBase)
            for step in x:
                state = self.cell(step, state) if is_cell else self.cell(step[None], state)[1]
            return self.head(state[0] if isinstance(state, tuple) else state)

    model, x = Looping(), torch.randn(3, 2, 4)
    mg.prune(model, keep=mg.Units(model, x).select(mg.scores.magnitude(model), 0.5))
    expected = model(other := torch.randn(5, 3, 4))
    torch.testing.assert_close(mg.shrink(model, x)(other), expected)
    assert model.cell.hidden_size == 3


def test_an_adapter_keeps_its_rank_and_is_saved_only_after_merging(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(settled(llama()), config).requires_grad_().eval()
    units, example = mg.Units(model, tokens()), tokens()
    mg.prune(model, keep=units.select(mg.scores.magnitude(model), 0.5, uniform=True))
    expected = outputs(model, example)
    mg.shrink(model, example)
    assert {len(p) for name, p in model.named_parameters() if "lora_A" in name} == {4}
    with pytest.raises(mg.MaskError, match="Merge a PEFT adapter"):
        model.save_pretrained(tmp_path)
    (merged := model.merge_and_unload()).save_pretrained(tmp_path)
    assert (merged.config.hidden_size, merged.config.intermediate_size) == (8, 12)
    torch.testing.assert_close(outputs(merged.from_pretrained(tmp_path), example), expected)


def test_uniform_evens_out_layers_of_one_name():
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)) for _ in range(2))
    )
    units = mg.Units(model, X, exclude="1.2.bias")
    scores = {group: torch.rand(group.size) + place for place, group in enumerate(units.groups)}
    for uniform in (False, True):
        masks = units.select(scores, 0.4, "global", uniform=uniform)
        assert (masks["0.0.bias"].sum() == masks["1.0.bias"].sum()) == uniform
