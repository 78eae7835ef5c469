"""`compress` and `recover`: from a pretrained model to a faster one that is as good.

`compressing` runs the stages. `measuring` finds how much each layer's errors matter, `curves` turns
that into the error of each size, `trials` corrects it, and `allocation` spends the budget.
`shrinking` and `sparsifying` are the two forms that the result can take. `recovery` distils from
the original. They all read their data through `batches`, compare models through `outputs` and
`timing`, and bound their memory through `offloading`.
"""

from maskgrad.compression.compressing import compress
from maskgrad.compression.recovery import recover
from maskgrad.compression.report import CompressionReport

__all__ = ["CompressionReport", "compress", "recover"]
