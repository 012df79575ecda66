"""The private PyTorch names that only joint graphs need."""

from operator import attrgetter

import torch
from torch._functorch._aot_autograd import descriptors as aot_descriptors
from torch._functorch._aot_autograd.schemas import JointWithDescriptors
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized,
    auto_functionalized_dense,
    auto_functionalized_v2,
    auto_functionalized_v2_dense,
)
from torch._higher_order_ops.effects import with_effects
from torch.export.dynamic_shapes import _DerivedDim as DerivedDim
from torch.export.dynamic_shapes import _DimHint as DimHint
from torch.export.dynamic_shapes import _StaticDim as StaticDim
from torch.nn.utils.stateless import _reparametrize_module as reparametrized
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

ON_COPIES = {
    auto_functionalized: auto_functionalized_dense,
    auto_functionalized_v2: auto_functionalized_v2_dense,
}
"""How PyTorch's graphs call an operator that writes, and what that means."""
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
aot_state_of = attrgetter("_aot_state")
