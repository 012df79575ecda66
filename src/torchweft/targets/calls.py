"""The steps of a plan for what PyTorch runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
from torch.fx import Node

from torchweft.compat.pytree import tree_leaves
from torchweft.core import graph as aten_graph
from torchweft.core.graph import OnCopies, TensorType
from torchweft.core.symbolic import python_source
from torchweft.ir import plan
from torchweft.ir.loops import Extern
from torchweft.ir.stages import Transfer
from torchweft.lowering.calls import arguments_of, workspaces_of
from torchweft.runtime import operators
from torchweft.targets.buffers import BufferTable, type_name


def planned_call(step: Extern, table: BufferTable) -> plan.Call | plan.Transfer:
    operands, origin = tuple(map(table.view, step.operands)), step.call.origin
    if kind := step.call.transfer:
        accelerator = (step.results if kind is Transfer.UPLOAD else step.operands)[0].buffer.device
        results = table.numbers(view.buffer for view in step.results)
        return plan.Transfer(kind.name.lower(), accelerator, operands, results)  # type: ignore[arg-type]
    node, op = origin.node, aten_graph.operator_of(origin.node)
    types = node.meta["type"][1] if node.target is aten_graph.ordered else node.meta["type"]
    kinds, workspaces = tree_leaves(types), workspaces_of(op)
    positions = [n for n, kind in enumerate(kinds) if isinstance(kind, TensorType)]
    op, copied = (op.op, op.written) if isinstance(op, OnCopies) else (op, None)
    return plan.Call(
        origin.operator,
        origin.line,
        operators.name_of(op) or plan.Live(op),
        *planned_argument(arguments_of(node), iter(operands)),
        results=tuple(  # type: ignore[misc]
            plan.Result(n, table.view(view), type_name(kinds[n].dtype), n in workspaces)
            for n, view in zip(positions, step.results, strict=True)
        ),
        bindings=tuple(x for x in _bindings(kinds) if x.symbol in step.call.binds),
        copied=copied,
    )


def planned_argument(value: Any, operands: Iterator[plan.View]) -> Any:
    """Each node takes the next of the `operands`."""
    if isinstance(value, Node):
        return next(operands)
    if isinstance(value, sympy.Basic):
        return plan.Number(python_source(value))
    if isinstance(value, tuple | list):
        return tuple(planned_argument(item, operands) for item in value)
    if isinstance(value, Mapping):
        return plan.Keywords(
            tuple((name, planned_argument(x, operands)) for name, x in value.items())
        )
    if value is None or isinstance(value, int | float | str | plan.View | plan.Number):
        return value
    return operators.as_constant(value) or plan.Live(value)


def _bindings(kinds: Sequence[Any]) -> Iterator[plan.Binding]:
    """Every place in the result where a symbol stands alone."""
    for position, kind in enumerate(kinds):
        if isinstance(kind, TensorType):
            for part, sizes in ("stride", kind.strides), ("size", kind.shape):
                for dim, size in enumerate(sizes):
                    if isinstance(size, sympy.Symbol):
                        yield plan.Binding(size.name, position, part, dim)  # type: ignore[arg-type]
        # A boolean is traced as `symbol == 1`.
        symbol = kind.lhs if isinstance(kind, sympy.Eq) else kind
        if isinstance(symbol, sympy.Symbol):
            yield plan.Binding(symbol.name, position, "int" if symbol.is_integer else "float")
