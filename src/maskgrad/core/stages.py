"""Reading which stages compute a module's weights."""

from torch import nn

from maskgrad.core.protocol import Stage

STAGES = "_maskgrad_stages"


def stages_of(module: nn.Module) -> dict[str, tuple[Stage, ...]]:
    """The stages of each computed weight of this module, first to last."""
    return module.__dict__.get(STAGES, {})


def all_stages(model: nn.Module) -> list[Stage]:
    """Every stage under `model`, once each."""
    found = {
        id(stage): stage
        for module in model.modules()
        for stages in stages_of(module).values()
        for stage in stages
    }
    return list(found.values())


def helper_modules(model: nn.Module) -> set[nn.Module]:
    """The modules, such as gates, that stages have added to `model`."""
    return {
        module
        for stage in all_stages(model)
        for helper in stage.helpers()
        for module in helper.modules()
    }
