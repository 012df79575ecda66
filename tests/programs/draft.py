"""A program under construction.

Each statement runs in eager as it is added, at every size, both as written and in float64. That
gives the next operator real shapes to look at, and says which values are exact: the same, bit for
bit, under any correct compiler. Only those may reach a discontinuous operator.
"""

import enum
import math
import re
from dataclasses import dataclass

import torch

from programs.effects import logged
from programs.inputs import LAYOUTS, Input
from programs.rounding import default_dtype, distance, is_unrounded, largest, widen

PRELUDE = """\
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64

from programs.effects import record, watch
from programs.inputs import Input
"""
MAX_INPUTS = 4
MAX_ELEMENTS = 1_000_000
OTHER_FLOATS = (torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
EAGER_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError)


class Unsuitable(Exception):
    """This draw cannot be used; draw again."""


def require(condition):
    if not condition:
        raise Unsuitable


class Rounding(enum.Enum):
    NONE = "moves or selects values"
    CORRECT = "rounds once, correctly"
    APPROXIMATE = "depends on the implementation"


@dataclass(frozen=True)
class Statement:
    text: str
    rounding: Rounding = Rounding.NONE
    has_result: bool = True
    writes: "Value | None" = None


@dataclass(eq=False)
class Value:
    draft: "Draft"
    name: str
    exact: bool

    def __str__(self):
        return self.name

    @property
    def tensors(self):
        return [scope[self.name] for scope in self.draft.scopes]

    @property
    def wide_tensors(self):
        return [scope[self.name] for scope in self.draft.wide_scopes]

    @property
    def pairs(self):
        return list(zip(self.tensors, self.wide_tensors, strict=True))

    @property
    def tensor(self):
        return self.tensors[0]

    @property
    def rank(self):
        return self.tensor.ndim

    @property
    def is_float(self):
        return self.tensor.is_floating_point()

    @property
    def sizes(self):
        """The shape as source text, which holds at every call."""
        return [f"{self}.size({dim})" for dim in range(self.rank)]

    def aliases(self, other):
        return any(
            a.untyped_storage() is b.untyped_storage()
            for a, b in zip(self.tensors, other.tensors, strict=True)
        )


class Draft:
    def __init__(self, random, calls):
        self.random = random
        self.calls = calls
        self.inputs = []
        self.lines = []
        self.values = []
        self.consumed = set()
        self._replay()

    def pick(self, suits=lambda value: True):
        """An earlier value, more likely a recent one, so that chains grow and branch."""
        candidates = [value for value in self.values if suits(value)]
        require(candidates)
        return self.random.choices(candidates, [1.7**n for n in range(len(candidates))])[0]

    def shapes(self, sizes):
        return tuple(tuple(eval(size, scope) for size in sizes) for scope in self.scopes)

    def operand(self, sizes, dtype=None, suits=lambda value: True):
        """Source text for a tensor of these sizes: an earlier value, a new input or a constant."""
        shapes = self.shapes(sizes)
        require(max(map(math.prod, shapes)) <= MAX_ELEMENTS)

        def fits(value):
            same_shape = tuple(tensor.shape for tensor in value.tensors) == shapes
            return same_shape and dtype in (None, value.tensor.dtype) and suits(value)

        has_room = len(self.inputs) < MAX_INPUTS
        if any(map(fits, self.values)) and (not has_room or self.random.random() < 0.65):
            return str(self.pick(fits))
        if has_room:
            return str(self.add_input(shapes, dtype))
        count = " * ".join(sizes) or "1"
        ramp = f"(torch.arange({count}) * 7 % 11).reshape([{', '.join(sizes)}])"
        dtype = dtype or torch.float32
        if dtype.is_floating_point:
            return f"(({ramp} - 5) * 0.25).to({spell(dtype)})"
        return f"({ramp} > 4)" if dtype == torch.bool else f"{ramp}.to({dtype})"

    def add_input(self, shapes, dtype=None):
        random = self.random
        dtype = dtype or self.draw_dtype()
        gradient = random.choices(["leaf", "interior", None], [6, 1, 2])[0]
        self.inputs.append(
            Input(
                shapes=shapes,
                dtype=dtype,
                layout=random.choice(LAYOUTS) if random.random() < 0.6 else "contiguous",
                coarse=random.random() < 0.4,
                gradient=gradient if dtype.is_floating_point else None,
                seed=random.randrange(10_000),
            )
        )
        self._bind_input(len(self.inputs) - 1)
        # Inputs go first in the list, where `pick` favours them least.
        self.values.insert(0, Value(self, f"x{len(self.inputs) - 1}", exact=True))
        return self.values[0]

    def draw_dtype(self):
        groups = [(torch.float32,), OTHER_FLOATS, INTEGERS, (torch.bool,)]
        return self.random.choice(self.random.choices(groups, [70, 18, 9, 3])[0])

    def try_operator(self, operator):
        """Add the statement that `operator` draws, or leave the draft as it was."""
        input_count, values, statement = len(self.inputs), list(self.values), None
        try:
            statement = operator(self)
            self._add(statement)
        except Unsuitable:
            del self.inputs[input_count:]
            self.values = values
            if statement and statement.writes:
                self._replay()

    def _add(self, statement):
        name = f"v{len(self.lines)}"
        line = f"{name} = {statement.text}" if statement.has_result else statement.text
        used = set(re.findall(r"\b[xv]\d+\b(?!\.size\()", statement.text))
        exact = all(value.exact for value in self.values if value.name in used)
        changed = [Value(self, name, exact=True)] if statement.has_result else []
        try:
            self._execute(line)
            if statement.writes:
                changed += [value for value in self.values if value.aliases(statement.writes)]
                self._differentiate()
        except EAGER_ERRORS as error:
            raise Unsuitable from error
        require(all(_is_tame(*pair) for value in changed for pair in value.pairs))
        for value in changed:
            value.exact &= exact and all(_is_exact(*pair, statement) for pair in value.pairs)
        if statement.has_result:
            self.values.append(changed[0])
        self.lines.append(line)
        self.consumed |= used - {str(statement.writes)}

    def _differentiate(self):
        """Raises if a write has spoilt a value that backward needs."""
        for call, scope in enumerate(self.scopes):
            tensors = [value.tensors[call] for value in self.values]
            totals = [tensor.sum() for tensor in tensors if tensor.requires_grad]
            leaves = [scope[f"leaf{number}"] for number in range(len(self.inputs))]
            leaves = [leaf for leaf in leaves if leaf is not None]
            if totals:
                with logged():
                    torch.autograd.grad(totals, leaves, retain_graph=True, allow_unused=True)

    def _replay(self):
        self.scopes = [{} for _ in range(self.calls)]
        self.wide_scopes = [{} for _ in range(self.calls)]
        self._execute(PRELUDE)
        for scope in self.wide_scopes:
            widen(scope)
        for number in range(len(self.inputs)):
            self._bind_input(number)
        self._execute("\n".join(self.lines))

    def _bind_input(self, number):
        for scopes, wide in ((self.scopes, False), (self.wide_scopes, True)):
            for call, scope in enumerate(scopes):
                argument = self.inputs[number].make(call, wide)
                scope[f"x{number}"], scope[f"leaf{number}"] = argument.tensor, argument.leaf

    def _execute(self, text):
        for scopes, dtype in ((self.scopes, torch.float32), (self.wide_scopes, torch.float64)):
            with logged(), default_dtype(dtype):
                for scope in scopes:
                    exec(text, scope)


def spell(dtype):
    """Floating dtypes go by bare names, which the float64 run rebinds."""
    return str(dtype).removeprefix("torch.") if dtype.is_floating_point else str(dtype)


def _is_tame(tensor, wide):
    """Finite, far from overflow, and accurate enough for a comparison to mean something."""
    if tensor.numel() > MAX_ELEMENTS or tensor.ndim > 5:
        return False
    if not tensor.is_floating_point():
        return torch.equal(tensor, wide)
    scale = largest(wide)
    limit = 1e4 if tensor.dtype == torch.float16 else 1e6
    return scale < limit and distance(tensor, wide) <= 0.05 * max(scale, 1)


def _is_exact(tensor, wide, statement):
    if not tensor.is_floating_point():
        return True
    if statement.rounding is Rounding.CORRECT:
        return is_unrounded(tensor, wide)
    return statement.rounding is Rounding.NONE and distance(tensor, wide) == 0
