"""What refitting and recovery each add, from copies of the model that are made on the way."""

import copy
from unittest import mock

import maskgrad as mg
from maskgrad.compression import compressing

HEADER = ["Row", "Masks alone", "Refitted", "Recovered"]


def keeping(models):
    """Within the block, `mg.compress` puts its model into `models` before and after the refit.

    A sparse model gets its masks from the refit, so the first copy is pruned by magnitude instead.
    """
    refit = compressing.refit_to_original

    def refit_and_keep(model, original, batches, densities, *others):
        models["masked"] = masked = copy.deepcopy(model)
        for name, density in densities.items():
            if density < 1:
                scores = masked.get_parameter(name).detach().abs()
                mg.prune(masked, keep={name: mg.select(scores, 1 - density)})
        refit(model, original, batches, densities, *others)
        models["refitted"] = copy.deepcopy(model)

    return mock.patch.object(compressing, "refit_to_original", refit_and_keep)


def table(results):
    for row, found in results.items():
        if "refitted" in found:
            stages = "masked", "refitted", "quality"
            yield [row, *(f"{found[stage]:.1f}{found['unit']}" for stage in stages)]
