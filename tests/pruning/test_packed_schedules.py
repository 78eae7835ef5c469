"""SET and RigL on packed weights, against the same run on unpacked ones."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import maskgrad as mg

END, EVERY = 8, 3
every_kind = pytest.mark.parametrize("kind", ["SET", "RigL"])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gru = nn.Conv1d(3, 4, 3), nn.GRU(4, 4)
        self.attention, self.head = nn.MultiheadAttention(4, 2), nn.Linear(4, 5)

    def forward(self, x):
        x = self.conv(x).permute(2, 0, 1)
        return self.head(self.attention(self.gru(x)[0], x, x)[0])


def make_model(draw=0, is_packed=True):
    """Half pruned, differently for each draw, with some of the same elements frozen in all."""
    torch.manual_seed(0)
    model = mg.freeze(Network().double(), {"head.weight": mg.at[0], "conv.weight": mg.at[1]})
    torch.manual_seed(draw)
    among = {name: mg.trainable(p) for name, p in model.named_parameters() if p.ndim > 1}
    keep = mg.select(mg.scores.random(model), 0.5, scope="layer", among=among)
    mg.prune(model, keep={name: mask | ~among[name] for name, mask in keep.items()})
    return mg.pack(model) if is_packed else model


def start(kind, model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    options = {"init_std": 0.1, **options} if kind == "SET" else options
    make = getattr(mg.schedules, kind)
    return model, optimizer, make(model, optimizer, end=END, every=EVERY, seed=0, **options)


def train(model, optimizer, schedule, until=END, run=None, part=slice(None)):
    for step in range(schedule.steps, until):
        generator = torch.Generator().manual_seed(step)
        batch = torch.randn(4, 3, 6, generator=generator, dtype=torch.float64)
        optimizer.zero_grad()
        for x in batch[part].chunk(2):
            ((run or model)(x) - 1).square().mean().backward()
        optimizer.step()
        schedule.step()
    return outcome(model)


def outcome(model):
    model = mg.unpack(copy.deepcopy(getattr(model, "module", model)))
    return model.state_dict(), mg.masks(model)


@every_kind
def test_a_packed_run_equals_the_unpacked_one(kind):
    run = start(kind, make_model())
    before, sizes = mg.masks(run[0]), [p.shape for p in run[0].parameters()]
    assert_close(train(*run), train(*start(kind, make_model(is_packed=False))))
    assert sizes == [p.shape for p in run[0].parameters()]
    assert all(
        not masks.pruned.equal(before[name].pruned) for name, masks in outcome(run[0])[1].items()
    )


def test_rigl_under_compilation():
    def layers():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.Linear(4, 5)).double()
        return mg.pack(mg.prune(model, keep=mg.select(mg.scores.random(model), 0.5)))

    torch.compiler.reset()
    run = start("RigL", layers())
    compiled = torch.compile(run[0], fullgraph=True, backend="aot_eager")
    assert_close(train(*run, run=compiled), train(*start("RigL", layers())))


def test_rigl_forms_dense_weights_on_update_steps_only():
    run = start("RigL", make_model())
    packed = run[0].conv._maskgrad_storages["weight_values"]
    watched = []
    for step in range(END):
        watched.append(packed.observer is not None)
        assert copy.deepcopy(packed).observer is None
        train(*run, until=step + 1)
    assert watched == [(step + 1) % EVERY == 0 for step in range(END)]


def saved_states(run):
    file = io.BytesIO()
    torch.save([part.state_dict() for part in run], file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@every_kind
def test_state_dicts_resume_in_any_order(kind):
    run = start(kind, make_model())
    halfway = train(*run, until=2 * EVERY - 1)
    states, expected = saved_states(run), train(*run)
    for order in itertools.permutations(range(3)):
        resumed = start(kind, make_model(draw=1))
        for index in order:
            resumed[index].load_state_dict(copy.deepcopy(states[index]))
        assert_close(train(*resumed), expected, atol=0, rtol=0)
    alone = make_model(draw=1)
    alone.load_state_dict(states[0])
    assert_close(outcome(alone), halfway, atol=0, rtol=0)


@pytest.mark.parametrize("only", [None, "masks"])
def test_a_file_brings_the_rewired_pattern(tmp_path, only):
    run, fresh, unpacked = start("SET", make_model()), make_model(1), make_model(1, False)
    expected, before = train(*run), outcome(fresh)
    mg.save(run[0], tmp_path / "file", only)
    mg.load(unpacked, tmp_path / "file")
    with mg.load(fresh, tmp_path / "file"):
        assert_close(outcome(fresh), outcome(unpacked) if only else expected, atol=0, rtol=0)
    assert_close(outcome(fresh), before, atol=0, rtol=0)


def test_a_task_does_not_rewire_a_pruned_base(tmp_path):
    run, fresh = start("SET", make_model()), make_model(1)
    train(*run)
    mg.save(run[0], tmp_path / "file", "trainable")
    before = outcome(fresh)
    with pytest.raises(mg.MaskError, match="packed with other masks"):
        mg.load(fresh, tmp_path / "file")
    assert_close(outcome(fresh), before, atol=0, rtol=0)


def test_another_number_of_weights_is_refused():
    def layer(rows):
        return mg.pack(mg.prune(nn.Linear(4, 4), mg.at[:rows]))

    saved, run = saved_states(start("SET", layer(1))), start("SET", layer(2))
    before = outcome(run[0])
    with pytest.raises(mg.MaskError, match="another pattern"):
        run[0].load_state_dict(saved[0])
    with pytest.raises(mg.MaskError, match="leaves 12 elements to train, expected the 8"):
        run[2].load_state_dict(saved[2])
    assert_close(outcome(run[0]), before)
    assert start("RigL", layer(2), sparsity=0.5)[2].density == 0.5
