"""How much each weight matters, as `{name: tensor}` for `mg.select`. Higher means keep.

Frozen elements are scored like any others, and pruned ones score `-inf`. A gated or packed weight
is scored as its module reads it, and a sparse layer by its `values`. The model is left as it was.

Every score takes these:
    params: Names or patterns; by default, the weights of linear, convolution, recurrent and
        attention layers, and of experts.
    exclude: Names or patterns to leave out of those.
    process_group: The ranks that call it together, each with its own batches, and get one result.
        By default, those of a DDP wrapper or FSDP2 in the model.
"""

from maskgrad.pruning.scores.activations import wanda
from maskgrad.pruning.scores.activations import wanda_scores as wanda_scores
from maskgrad.pruning.scores.data_free import magnitude, random, synflow
from maskgrad.pruning.scores.gradients import fisher, grasp, snip
from maskgrad.pruning.scores.inputs import MatrixLayout as MatrixLayout
from maskgrad.pruning.scores.inputs import Use as Use
from maskgrad.pruning.scores.inputs import uses_of as uses_of
from maskgrad.pruning.scores.intercepting import ModuleCall as ModuleCall
from maskgrad.pruning.scores.intercepting import intercepting as intercepting
from maskgrad.pruning.scores.padding import Padding as Padding
from maskgrad.pruning.scores.padding import RowFilter as RowFilter
from maskgrad.pruning.scores.padding import TokenMasks as TokenMasks
from maskgrad.pruning.scores.progress import progress_bar as progress_bar
from maskgrad.pruning.scores.scoring import Batch as Batch
from maskgrad.pruning.scores.scoring import BatchLoss as BatchLoss
from maskgrad.pruning.scores.scoring import Scoring as Scoring
from maskgrad.pruning.scores.scoring import check_data as check_data
from maskgrad.pruning.scores.scoring import reading_as as reading_as

__all__ = ["fisher", "grasp", "magnitude", "random", "snip", "synflow", "wanda"]
