"""Recurrent layers, as a scan over products and pointwise operators.

PyTorch's own decompositions leave out the dropout between layers, and pick an operator with no
gradient when only the weights need one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from torchweft.core.errors import Untraceable
from torchweft.frontend.tracing.loops import can_hold
from torchweft.frontend.tracing.steps import Operands, Recurrence, Scan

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


class _Packing(NamedTuple):
    """A packed sequence as a padded one. In its padding a row keeps its state."""

    is_real: Tensor
    sources: Tensor
    """For each step and row, its place in the packed data. Padding repeats the row's first step."""
    places: Tensor
    """The reverse of that."""

    @classmethod
    def of(cls, batch_sizes: Tensor, batch: int, count: int) -> _Packing:
        rows = torch.arange(batch, device=batch_sizes.device)
        is_real = rows < batch_sizes[:, None]
        sources = (batch_sizes.cumsum(0) - batch_sizes)[:, None] * is_real + rows
        steps = torch.arange(is_real.numel(), device=rows.device)
        places = rows.new_zeros(count + 1).index_put(
            (sources.where(is_real, count).flatten(),), steps
        )
        return cls(is_real[..., None], sources, places[:count])


def layers(
    cell: Cell, scan: Scan, dropout: Callable[..., Tensor], *args: Any
) -> tuple[Tensor, ...]:
    if is_packed := _is_packed(args):
        args, batch_sizes = (args[0], *args[2:], False), args[1]
    x, first, weights, has_biases, depth, p, is_training, is_bidirectional, batch_first = args
    first = [first] if isinstance(first, Tensor) else first
    directions = 1 + is_bidirectional
    count = len(weights) // (depth * directions)
    x = x.transpose(0, 1) if batch_first else x
    if x.shape[0] == 0:
        raise Untraceable("a sequence is empty")
    if is_packed and not can_hold(x):
        raise Untraceable("the lengths of a packed sequence depend on data")
    packing = _Packing.of(batch_sizes, first[0].shape[1], x.shape[0]) if is_packed else None
    last: list[State] = []
    for layer in range(depth):
        x = dropout(x, p, is_training) if layer else x
        outputs = []
        for n in range(layer * directions, (layer + 1) * directions):
            own = list(weights[n * count : (n + 1) * count])
            own[2:2] = [] if has_biases else [None, None]
            sweep = _Sweep(cell, *own)
            output, state = sweep.over(
                x, [s[n] for s in first], scan, bool(n % directions), packing
            )
            outputs.append(output)
            last.append(state)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


class _Sweep(NamedTuple):
    """One layer in one direction."""

    cell: Cell
    input_weight: Tensor
    state_weight: Tensor
    input_bias: Tensor | None
    state_bias: Tensor | None
    projection: Tensor | None = None

    def over(
        self, x: Tensor, first: State, scan: Scan, is_reversed: bool, packing: _Packing | None
    ) -> tuple[Tensor, State]:
        gates = linear(x, self.input_weight, self.input_bias)
        if self.projection is not None or self.cell not in (_lstm, _gru):
            first = first[0].to(gates.dtype), *first[1:]  # Under autocast a product decides it.
        sequences = [gates[packing.sources], packing.is_real] if packing else [gates]
        weights = [
            w for w in (self.state_weight, self.projection, self.state_bias) if w is not None
        ]
        operands = Operands(first, sequences, weights)
        last, (output,) = scan(Recurrence(self._step, sequences[0].shape[0], operands, is_reversed))
        return output.flatten(0, 1)[packing.places] if packing else output, last

    def _step(self, before: State, slices: State, weights: State) -> tuple[State, State]:
        bias = None if self.state_bias is None else weights[-1]
        state = self.cell(slices[0], linear(before[0], weights[0], bias), before)
        if self.projection is not None:
            state = linear(state[0], weights[1]), state[1]
        for is_real in slices[1:]:
            state = [new.where(is_real, old) for new, old in zip(state, before, strict=True)]
        return state, state[:1]
