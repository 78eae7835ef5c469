"""Each family of models: prune half its units, shrink, train, save, load and export."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import maskgrad as mg
from tests.units.models import MODELS, calibrated, gpt2, llama, output, settled, size, tokens

# The number of units in each group that can be pruned.
GROUPS = {
    "vgg": [8, 12, 16],
    "unet": [4, 8, 12, 8, 8, 4],
    "se-resnext": [8, 16, 16, 4],
    "fused": [3, 10],
    "resnet": [8, 4, 4, 16, 4, 4, 8, 8, 32],
    "convnext": [16, 64, 64, 32, 128],
    "bert": [16, 4, 24, 4, 24, 16],
    "vit": [16, 4, 24, 4, 24],
    "gpt2": [16, 4, 64, 4, 64],
    "llama": [16, 4, 24, 4, 24],
}


def halved(model, example, **options):
    units = mg.Units(model, example, **options)
    return mg.prune(model, keep=units.select(mg.scores.random(model), sparsity=0.5))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    torch.manual_seed(0)
    make, draw = MODELS[request.param]
    model, example = settled(make()), draw()
    masked = copy.deepcopy(calibrated(halved(model, example), draw(8, 32)))
    return request.param, masked, mg.shrink(model, example), make, draw


def test_each_group_is_found_and_halved(case):
    name, masked, small, _, draw = case
    before, after = ([g.size for g in mg.Units(m, draw()).groups] for m in (masked, small))
    assert before == GROUPS.get(name, before) and len(before) > (20 if name == "mobilenet" else 1)
    # A lone head is no unit any more.
    assert after == [round(count / 2) for count in before if count > 2]
    assert mg.summary(small).pruned == 0
    assert size(small) == size(masked) - mg.summary(masked).pruned


def test_outputs_are_those_of_the_masked_model(case):
    _, masked, small, _, draw = case
    inputs = draw(3, 32)
    expected = output(masked, inputs)
    assert expected.std(0).max() > 2e-3
    assert_close(output(small, inputs), expected)


def test_it_trains_as_the_masked_model_does(case):
    _, *models, _, draw = case
    inputs, results = draw(4, 32), []
    for model in copy.deepcopy(models):
        model.double()
        for module in model.modules():
            module.training = isinstance(module, torch.nn.BatchNorm2d)
        inputs = inputs if isinstance(inputs, dict) else inputs.double()
        output(model, inputs).square().mean().backward()
        torch.optim.SGD(model.parameters(), 1e-3).step()
        results.append(output(model, inputs))
    assert_close(*results)


def test_its_file_loads_into_a_full_size_model(case, tmp_path):
    _, _, small, make, draw = case
    mg.save(small, tmp_path / "small.safetensors")
    fresh, inputs = make().eval(), draw(3)
    mg.load(fresh, tmp_path / "small.safetensors")
    assert output(fresh, inputs).equal(output(small, inputs))
    assert size(fresh) == size(small)


@pytest.mark.filterwarnings("ignore")
def test_it_exports_to_onnx(case, tmp_path):
    import onnxruntime

    name, masked, small, _, draw = case
    inputs = draw()
    arguments = inputs if isinstance(inputs, dict) else {"x": inputs}

    class Logits(torch.nn.Module):
        def forward(self, *values):
            if isinstance(inputs, dict):
                cache = {"use_cache": False} if name != "bert" else {}
                return output(self.model, dict(zip(inputs, values, strict=True)) | cache)
            return output(self.model, *values)

    wrapper, path = Logits().eval(), str(tmp_path / "small.onnx")
    wrapper.model = small
    # The older exporter takes a tenth of the time, and the manual runs the newer one.
    torch.onnx.export(wrapper, (*arguments.values(),), path, input_names=[*arguments], dynamo=False)
    (found,) = onnxruntime.InferenceSession(path).run(
        None, {key: value.numpy() for key, value in arguments.items()}
    )
    assert_close(torch.from_numpy(found), output(masked, inputs))


def test_multiply_adds_are_those_that_torch_counts(case):
    _, masked, small, _, draw = case
    inputs, counted = draw(), []
    for model in (masked, small):
        backend = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
        with backend, FlopCounterMode(display=False) as counter:
            output(model, inputs)
        counted.append(counter.get_total_flops() // 2)
    summary = mg.summary(masked, inputs)
    assert [summary.macs, summary.live_macs] == counted
    assert mg.Units(masked, inputs).macs == summary.macs
    assert summary.dead_units > 0 == mg.summary(small, inputs).dead_units


@pytest.mark.parametrize("name", ["se-resnext", "llama"])
@pytest.mark.parametrize("scope", ["layer", "global"])
def test_keep_macs_is_met_by_the_shrunk_model(name, scope):
    make, draw = MODELS[name]
    model, example = make(), draw()
    units = mg.Units(model, example)
    mg.prune(model, keep=units.select(mg.scores.random(model), keep_macs=0.7, scope=scope))
    assert 0.6 < mg.summary(mg.shrink(model, example), example).macs / units.macs <= 0.7


@pytest.mark.parametrize("make", [gpt2, llama])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generate_works_with_its_cache(make, attention):
    model = settled(make(attn_implementation=attention))
    units = mg.Units(model, tokens()["input_ids"], kinds=["channels", "heads"])
    assert [group.size for group in units.groups] == GROUPS[make.__name__][1:]
    # Only the first block loses heads.
    mg.prune(model, keep=units.select(mg.scores.random(model, "*.0.*proj.weight"), 0.5))
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    prompt, before = tokens(1), size(model)
    expected = model.generate(**prompt, use_cache=False, **options).logits
    mg.shrink(model, tokens())
    assert size(model) < before
    assert_close(model.generate(**prompt, use_cache=True, **options).logits, expected)


@pytest.mark.parametrize(
    ("name", "exclude"),
    [
        ("llama", None),
        ("vit", None),
        ("resnet", None),
        ("gpt2", "*.attn.*"),
        ("bert", ["*.attention.*", "*.pooler.*"]),
    ],
)
def test_save_pretrained_round_trips_where_the_config_can_say_it(name, exclude, tmp_path):
    make, draw = MODELS[name]
    model, inputs = settled(make()), draw(3)
    config, full_size = model.config, size(model)
    mg.shrink(halved(model, draw(), exclude=exclude), draw()).save_pretrained(tmp_path)
    assert_close(output(type(model).from_pretrained(tmp_path), inputs), output(model, inputs))
    mg.save(model, tmp_path / "small.safetensors")
    fresh = type(model)(config)
    assert size(fresh) == full_size > size(model)
    mg.load(fresh, tmp_path / "small.safetensors")
    assert size(type(model)(fresh.config)) == size(model)


def test_elsewhere_saving_points_to_mg_save(tmp_path):
    model = mg.shrink(halved(MODELS["bert"][0](), tokens(), kinds=["heads"]), tokens())
    mg.save(model, tmp_path / "small.safetensors")
    mg.load(fresh := MODELS["bert"][0](), tmp_path / "small.safetensors")
    for each in (model, model.bert, copy.deepcopy(model), fresh):
        with pytest.raises(mg.MaskError, match=r"no config builds.*mg\.save.*uniform=True"):
            each.save_pretrained(tmp_path / "folder")
    assert not (tmp_path / "folder").exists()
    attention = model.bert.encoder.layer[0].attention.self
    assert (attention.num_attention_heads, attention.all_head_size) == (2, 8)
    assert model.config.num_attention_heads == 4


def test_sizes_at_which_the_config_drops_a_shortcut_are_refused(tmp_path):
    model, example = settled(MODELS["resnet"][0]()), MODELS["resnet"][1]()
    units = mg.Units(model, example)
    # The first stage becomes as wide as the stem, so a new model would have no projection there.
    scores = {group: torch.rand(group.size) for group in units.groups if "stages.0" in group.name}
    mg.shrink(mg.prune(model, keep=units.select(scores, 0.5)), example)
    with pytest.raises(mg.MaskError, match="no config builds"):
        model.save_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_stand_ins_export():
    layer = torch.nn.TransformerDecoderLayer(16, 4, 32, batch_first=True).eval()
    inputs = torch.randn(2, 5, 16), torch.randn(2, 3, 16)
    mg.prune(layer, {"self_attn.out_proj.weight": mg.at[:, :4], "linear2.weight": True})
    expected = layer(*inputs)
    mg.shrink(layer, inputs)
    assert layer.self_attn.num_heads == 3 and size(layer.linear1) == 0
    assert_close(torch.export.export(layer, inputs).module()(*inputs), expected)
