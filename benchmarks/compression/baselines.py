"""What a user would do without `mg.compress`."""

import copy

import torch
import torch.nn.functional as F

import maskgrad as mg


def oneshot(model, task, sparsity, minutes=None):
    """`mg.prune_oneshot` with its defaults, on as many tokens as `mg.compress` calibrates on."""
    mg.prune_oneshot(model, lambda batch: model(**batch), task.inputs[:70], sparsity)
    return {}


def torch_pruning(model, task, keep_macs, steps):
    """Prune by Torch-Pruning's best importance, and then call `mg.recover`.

    The best is the one whose outputs are closest to the original's on some inputs, once the batch
    norms' statistics are renewed on others. Taylor's labels are the original's predictions.
    """
    import torch_pruning as tp

    importances = {
        "L1": tp.importance.GroupMagnitudeImportance(p=1),
        "L2": tp.importance.GroupMagnitudeImportance(p=2),
        "LAMP": tp.importance.LAMPImportance(),
        "FPGM": tp.importance.FPGMImportance(),
        "BN scale": tp.importance.BNScaleImportance(),
        "Taylor": tp.importance.GroupTaylorImportance(),
    }
    original, example = task.model, task.inputs[0][:1]
    budget = keep_macs * tp.utils.count_ops_and_params(original, example)[0]
    for x in task.inputs[:12]:
        logits = original(x)
        F.cross_entropy(logits, logits.argmax(1)).backward()

    def pruned(importance, is_global, ratio):
        twin = copy.deepcopy(original)
        for new, old in zip(twin.parameters(), original.parameters(), strict=True):
            new.grad = old.grad.clone()
        options = {"pruning_ratio": ratio, "global_pruning": is_global, "ignored_layers": [twin.fc]}
        tp.pruner.BasePruner(twin, example, importance, **options).step()
        return twin

    def within_budget(importance, is_global):
        low, high = 0.0, 0.7
        for _ in range(7):
            twin = pruned(importance, is_global, middle := (low + high) / 2)
            fits = tp.utils.count_ops_and_params(twin, example)[0] <= budget
            low, high = (low, middle) if fits else (middle, high)
        return pruned(importance, is_global, high)

    @torch.no_grad()
    def distance(twin):
        twin = copy.deepcopy(twin)
        torch.optim.swa_utils.update_bn([torch.cat(task.inputs[:4])], twin)
        return F.kl_div(
            twin.eval()(held_out).log_softmax(1), expected, reduction="batchmean"
        ).item()

    held_out = torch.cat(task.inputs[-6:])
    with torch.no_grad():
        expected = original(held_out).softmax(1)
    candidates = {
        f"{name}, {'global' if is_global else 'local'}": within_budget(importance, is_global)
        for name, importance in importances.items()
        for is_global in (False, True)
    }
    distances = {name: distance(twin) for name, twin in candidates.items()}
    best = candidates[min(distances, key=distances.get)]
    vars(model).update(vars(mg.recover(best, original, task.inputs, steps=steps)))
    return {"distances": distances}
