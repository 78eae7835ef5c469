"""How much each weight matters, as `{name: tensor}` for `mg.select`. Higher means keep.

Frozen elements are scored like any others, and pruned ones score `-inf`. A gated or packed weight
is scored as its module reads it, and a sparse layer by its `values`. The model is left as it was.

Every score takes these:
    params: Names or patterns; by default, the weights of linear, convolution, recurrent and
        attention layers.
    exclude: Names or patterns to leave out of those.
    process_group: The ranks that call it together, each with its own batches, and get one result.
        By default, those of a DDP wrapper or FSDP2 in the model.
"""

from maskgrad.pruning.scores.activations import wanda
from maskgrad.pruning.scores.data_free import magnitude, random, synflow
from maskgrad.pruning.scores.gradients import fisher, grasp, snip
from maskgrad.pruning.scores.scoring import Scoring as Scoring

__all__ = ["fisher", "grasp", "magnitude", "random", "snip", "synflow", "wanda"]
