"""`fuse`: a copy of a model that is as fast as it can be on the CPU, for inference alone.

`layers` gives each linear layer, convolution and max pooling a kernel with a constant weight.
`recording` finds the modules that run the same steps for any input. `folding` merges those steps
into the products before them, and `replay` runs the result in place of the module's `forward`.
"""

from maskgrad.inference.fusing import FusedModel, fuse

__all__ = ["FusedModel", "fuse"]
