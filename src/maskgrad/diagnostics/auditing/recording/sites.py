"""Records where in the model and in the user's code each operation of a step ran."""

import bisect
import os
import sys
from dataclasses import dataclass, replace
from types import FrameType

from torch import nn
from torch.autograd.graph import Node

from maskgrad._torch import next_node_number, node_number
from maskgrad.core.running import leaf_of


@dataclass(frozen=True)
class CallSite:
    """One call of a torch function, which made the autograd nodes numbered `first` to `end - 1`.

    `module` is None outside the model, which is usually in the loss.
    """

    operation: str
    module: str | None
    line: str
    first: int
    end: int

    @property
    def name(self) -> str:
        """What a finding about this call is named after."""
        return self.module or "loss"

    def __str__(self) -> str:
        place = "outside the model" if self.module is None else f"in {self.module}"
        return f"`{self.operation}` {place} ({self.line})"


class CallSites:
    """The sites of one run of a closure, in order."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._names[id(model)] = type(model).__name__
        self._sites: list[CallSite] = []

    def add(self, operation: str, first: int) -> CallSite:
        """Record the call that has just returned.

        The module and the line are read from the Python stack, as a traceback's are. That needs
        no hooks, and covers methods other than `forward`.
        """
        module, line = None, None
        frame: FrameType | None = sys._getframe()
        while frame is not None and (module is None or line is None):
            code, source = frame.f_code, frame.f_globals.get("__name__", "")
            if source == f"{__package__}.step":
                break
            if line is None and source.startswith("maskgrad.losses."):
                operation = f"mg.{code.co_name}"
            elif line is None and source.partition(".")[0] not in ("torch", "maskgrad"):
                line = f"{os.path.basename(code.co_filename)}:{frame.f_lineno}"
            if module is None and code.co_varnames[:1] == ("self",):
                module = self._names.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        site = CallSite(operation, module, line or "inside torch", first, next_node_number())
        self._sites.append(site)
        return site

    def of(self, node: Node | None) -> CallSite | None:
        """Find the call that made a node, if that was in this run."""
        if node is None or leaf_of(node) is not None:
            return None
        number = node_number(node)
        index = bisect.bisect_right(self._sites, number, key=lambda site: site.end)
        if index == len(self._sites) or number < self._sites[0].first - 1:
            return None
        site = self._sites[index]
        # The node of an `autograd.Function` is made just before the operations inside it run.
        return site if number >= site.first else replace(site, operation=node.name())
