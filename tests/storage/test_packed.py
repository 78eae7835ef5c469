"""A file does not depend on whether the model was packed."""

import copy

import pytest
import torch

import maskgrad as mg
from tests.storage.models import Everything, mask, snapshot, train


@pytest.mark.parametrize("only", [None, "trainable"])
@pytest.mark.parametrize("source", ["packed", "unpacked"])
@pytest.mark.parametrize("target", ["packed", "unpacked"])
def test_packed_and_unpacked_models_read_each_others_files(path, only, source, target):
    saved, fresh = mask(Everything()), Everything(seed=int(only is None))
    train(mg.pack(saved) if source == "packed" else saved)
    if target == "packed":
        mg.pack(mask(fresh))
    before = snapshot(fresh)
    mg.save(saved, path, only)
    with mg.load(fresh, path):
        assert snapshot(mg.unpack(copy.deepcopy(fresh))) == snapshot(mg.unpack(saved))
        torch.testing.assert_close(fresh(), saved())
    assert snapshot(fresh) == before


@pytest.mark.parametrize("only", [None, "trainable"])
def test_values_keep_a_precision_that_their_weight_lacks(path, only):
    def packed():
        return mg.pack(mask(Everything().bfloat16()), dtype=torch.float32)

    saved, fresh, unpacked = train(packed()), packed(), Everything().bfloat16()
    mg.save(saved, path, only)
    mg.load(fresh, path)
    mg.load(unpacked, path)
    assert snapshot(fresh) == snapshot(saved)
    assert not fresh.embed.weight_values.equal(fresh.embed.weight_values.bfloat16().float())
    assert snapshot(unpacked) == snapshot(mg.unpack(saved))


@pytest.mark.parametrize("only", [None, "trainable", "masks"])
def test_a_model_packed_with_other_masks_is_refused(path, only):
    mg.save(mask(Everything()), path, only)
    model = mg.pack(mg.freeze(Everything(seed=1), {"dense.weight": mg.at[0]}))
    before = snapshot(model)
    with pytest.raises(mg.MaskError, match=r"dense\.weight: is packed with other masks"):
        mg.load(model, path)
    assert snapshot(model) == before
