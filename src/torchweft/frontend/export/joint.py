"""The graph that a user edits."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from torchweft.core.descriptors import Descriptor
from torchweft.core.graph import outputs, placeholders
from torchweft.frontend.export.signature import GraphSignature

LINE = "weft_line"
"""In a node's `meta`: the user's line that it came from."""
REACHED_FROM = "weft_reached_from"
"""In the `meta` of a node that no edit made: None in the forward. In the backward, the results
from which autograd reaches it, as far as they are known."""


@dataclass(eq=False)
class Joint:
    """A forward and its backward as one functional graph of ATen operators.

    `inputs` describes the placeholders of `graph`, and `outputs` what it returns, in order.
    """

    graph: GraphModule = field(repr=False)
    inputs: list[Descriptor]
    outputs: list[Descriptor]
    _signature: GraphSignature = field(repr=False)

    def node(self, descriptor: Descriptor) -> Any:
        """The placeholder of an input, or what the graph now returns for an output.

        A token is both, and gives its placeholder.
        """
        if descriptor in self.inputs:
            return placeholders(self.graph.graph)[self.inputs.index(descriptor)]
        if descriptor in self.outputs:
            return outputs(self.graph.graph)[self.outputs.index(descriptor)]
        known = [*map(repr, self.inputs + self.outputs)]
        nearest = difflib.get_close_matches(repr(descriptor), known, cutoff=0)
        raise KeyError(f"the graph has no {descriptor!r}; the nearest are {', '.join(nearest)}")
