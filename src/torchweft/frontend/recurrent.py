"""Recurrent layers, as a scan over products and pointwise operators.

PyTorch's own decompositions leave out the dropout between layers, and pick an operator with no
gradient when only the weights need one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from torchweft.core.errors import Untraceable
from torchweft.frontend.tracing.loops import Operands, Scan

State = Sequence[Tensor]
Cell = Callable[[Tensor, Tensor, State], State]
"""The next state, from the input's part of the gates, the state's part, and the state."""


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (from_input + from_state).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    x, h = from_input.chunk(3, -1), from_state.chunk(3, -1)
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return ((state[0] - candidate) * update + candidate,)


CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda from_input, from_state, state: ((from_input + from_state).tanh(),),
    torch.rnn_relu: lambda from_input, from_state, state: ((from_input + from_state).relu(),),
}


FUSED_ON_A_GPU: dict[Any, Cell] = {torch.lstm_cell: _lstm, torch.gru_cell: _gru}
"""There they are operators that cannot be traced."""


def stepped(cell: Cell, x: Tensor, state: Any, *weights: Any) -> Any:
    """One call of a cell. The weights are the input's and the state's, and then their biases."""
    before = [state] if isinstance(state, Tensor) else state
    if any(part.shape != (x.shape[0], weights[1].shape[1]) for part in before):
        raise Untraceable("the state of a recurrent cell does not fit its input")
    gates = linear(x, *weights[::2]), linear(before[0], *weights[1::2])
    after = cell(*gates, [part.to(gates[0].dtype) for part in before])
    return after[0] if isinstance(state, Tensor) else tuple(after)


def step_count(args: Sequence[Any]) -> Any:
    """How many times a call runs its cell, or None where that depends on data."""
    if _is_packed(args):
        return None
    x, _, _, _, depth, _, _, is_bidirectional, batch_first = args
    return x.shape[int(batch_first)] * depth * (1 + is_bidirectional)


def _is_packed(args: Sequence[Any]) -> bool:
    return isinstance(args[3], list | tuple)


def layers(
    cell: Cell, scan: Scan, dropout: Callable[..., Tensor], *args: Any
) -> tuple[Tensor, ...]:
    if _is_packed(args):
        raise Untraceable("the lengths of a packed sequence depend on data")
    x, first, weights, has_biases, depth, p, is_training, is_bidirectional, batch_first = args
    first = [first] if isinstance(first, Tensor) else first
    directions = 1 + is_bidirectional
    count = len(weights) // (depth * directions)
    x = x.transpose(0, 1) if batch_first else x
    if x.shape[0] == 0:
        raise Untraceable("a sequence is empty")
    last: list[State] = []
    for layer in range(depth):
        x = dropout(x, p, is_training) if layer else x
        outputs = []
        for n in range(layer * directions, (layer + 1) * directions):
            own = list(weights[n * count : (n + 1) * count])
            own[2:2] = [] if has_biases else [None, None]
            output, state = _sweep(cell, scan, x, [s[n] for s in first], own, bool(n % directions))
            outputs.append(output)
            last.append(state)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


def _sweep(
    cell: Cell, scan: Scan, x: Tensor, first: State, weights: Sequence[Any], is_reversed: bool
) -> tuple[Tensor, State]:
    input_weight, state_weight, input_bias, state_bias, *projection = weights

    def step(state: State, slices: State, weights: State) -> tuple[State, State]:
        bias = None if state_bias is None else weights[-1]
        state = cell(slices[0], linear(state[0], weights[0], bias), state)
        if projection:
            state = linear(state[0], weights[1]), state[1]
        return state, state[:1]

    from_input = linear(x, input_weight, input_bias)
    if projection or cell not in (_lstm, _gru):  # Under autocast a product decides its type.
        first = first[0].to(from_input.dtype), *first[1:]
    invariants = [x for x in (state_weight, *projection, state_bias) if x is not None]
    last, (output,) = scan(step, x.shape[0], Operands(first, [from_input], invariants), is_reversed)
    return output, last
