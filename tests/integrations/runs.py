"""What the tests of both trainers share."""

import torch

import maskgrad as mg
from maskgrad.core.masks import mask_state
from maskgrad.core.selection import param_refs

STEPS = 12


def schedule_maker(kind, **options):
    def make(model, optimizer):
        if kind == "gradual":
            return mg.schedules.Gradual(model, optimizer, 0.875, end=10, every=2, **options)
        # Step 7 needs the gradient of the first pass after resuming at step 6.
        return mg.schedules.RigL(model, optimizer, 0.75, end=STEPS, every=7, **options)

    return make if kind in ("gradual", "rigl") else None


def mask_at_random(model, name, seed):
    """Overlapping masks, which a resumed run draws differently and must get from its checkpoint."""
    shape = model.get_parameter(name).shape
    frozen, pruned = torch.rand(2, *shape, generator=torch.Generator().manual_seed(seed)) < 0.3
    return mg.prune(mg.freeze(model, {name: frozen}), {name: pruned})


def outcome(model):
    """The weights and the raw masks as lists, which compare exactly."""
    found = {key: tensor.tolist() for key, tensor in model.state_dict().items()}
    for ref in param_refs(model):
        state = mask_state(ref)
        found[ref.name, "masks"] = (
            state.frozen.tolist(),
            state.pruned.tolist(),
            state.requires_grad,
        )
    return found
