"""Stages: what each tensor is, with nothing yet said about where or when it is computed.

A stage's expressions count its own dimensions with axes 0, 1, ...; axes that it reduces follow.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar

from torchweft.ir.dtypes import DType
from torchweft.ir.expr import Expr
from torchweft.ir.index import Index, Shape, Size, product


@dataclass(frozen=True)
class Origin:
    """The operator and the user's line that a stage came from."""

    operator: str
    line: str
    node: Any = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    origin: Origin
    shape: Shape
    dtype: DType | None
    """None where only PyTorch can read the elements."""
    device: str = field(default="cpu", kw_only=True)

    needs_stored_operands: ClassVar[bool] = False
    """Whether an operand that is just a read must come from memory, and so is never inlined."""

    @property
    def defines(self) -> list[Stage]:
        """What later stages may read of it."""
        return [self]

    def at(self, *indices: Index) -> Expr:
        assert self.dtype is not None
        return Read(self.dtype, (), indices, self)

    def work(self) -> list[tuple[Expr, Size]]:
        """Each expression, and how many times it is evaluated."""
        return []


@dataclass(frozen=True, eq=False)
class Read(Expr):
    """The element of a stage at `indices`. Scheduling inlines it or makes it a `Load`."""

    stage: Stage


@dataclass(frozen=True, eq=False)
class InMemory(Stage):
    """An input of the graph, or a result of a call or of a microkernel."""

    strides: Shape


class Passed(Stage):
    """An operand or a result of a region. It is stored, in a layout that only scheduling knows."""


@dataclass(frozen=True, eq=False)
class HostScalar(Stage):
    """A number that the host computes from `source` before each run."""

    source: Any


@dataclass(frozen=True, eq=False)
class Map(Stage):
    body: Expr

    def work(self) -> list[tuple[Expr, Size]]:
        return [(self.body, product(self.shape))]


@dataclass(frozen=True, eq=False)
class Reduce(Stage):
    """`finish` of the fold of `body` by `op` over the further axes `folded`."""

    op: str
    folded: Shape
    body: Expr
    finish: Expr

    def work(self) -> list[tuple[Expr, Size]]:
        return [(self.body, product(self.shape + self.folded)), (self.finish, product(self.shape))]


@dataclass(frozen=True, eq=False)
class Unrolled(Stage):
    """Each step of its own axes `extents` gives several elements, which share loads in registers.

    It is stored row-major. Its last `folded` axes are summed, and the one before is vectorised.
    """

    extents: Shape
    folded: int
    elements: Mapping[tuple[Index, ...], Expr]
    """By their coordinates."""

    def work(self) -> list[tuple[Expr, Size]]:
        return [(value, product(self.extents)) for value in self.elements.values()]


@dataclass(frozen=True, eq=False)
class Cumulative(Stage):
    """The running fold of `body` by `op` along `dim`."""

    op: str
    dim: int
    body: Expr

    def work(self) -> list[tuple[Expr, Size]]:
        return [(self.body, product(self.shape))]


@dataclass(frozen=True, eq=False)
class Contract(Stage):
    """Of shape (batch, m, n): the sum over axis 3 of `left`(b, m, k) times `right`(b, k, n)."""

    depth: Size
    left: Expr
    right: Expr

    needs_stored_operands = True

    def work(self) -> list[tuple[Expr, Size]]:
        batch, rows, columns = self.shape
        return [(self.left, batch * rows * self.depth), (self.right, batch * columns * self.depth)]


@dataclass(frozen=True, eq=False)
class GroupedContract(Contract):
    """Axis 4 counts `groups`, each of which reaches from the end of the one before to `ends`.

    They cut the rows, each group with its own `right`, or the depth, each into its own batch.
    """

    groups: Size
    ends: Expr
    cuts_depth: bool

    def work(self) -> list[tuple[Expr, Size]]:
        return [*super().work(), (self.ends, self.groups)]


@dataclass(frozen=True)
class AttentionSettings:
    scale: float
    drop: float
    is_causal: bool
    is_safe: bool
    bias_replaces: bool


ATTENTION_AXES = {
    **dict.fromkeys(("q", "grad_q"), (3, 5)),
    **dict.fromkeys(("k", "grad_k"), (4, 5)),
    **dict.fromkeys(("v", "grad_v"), (4, 6)),
    **dict.fromkeys(("out", "grad_out"), (3, 6)),
    "bias": (3, 4),
    **dict.fromkeys(("statistics", "needed"), (3, 7)),
    "key": (),
}
"""The axes along the rows and the columns of each matrix of a head."""


@dataclass(frozen=True, eq=False)
class Attend(Stage):
    """Attention or its gradients. It is read only through its `results`.

    Its axes are (batch, key head, query head of that, query, key, depth, value depth, statistic,
    part). The parts share out the queries, and each leaves its own gradients for keys and values.
    """

    settings: AttentionSettings
    operands: dict[str, Expr]
    results: dict[str, tuple[InMemory, tuple[Index, ...]]]
    """Each with the coordinates of its element at the axes."""

    needs_stored_operands = True

    @property
    def defines(self) -> list[Stage]:
        return [result for result, _ in self.results.values()]

    def work(self) -> list[tuple[Expr, Size]]:
        return [(operand, product(self.shape[:5])) for operand in self.operands.values()]


@dataclass(frozen=True, eq=False)
class Write:
    """Over its own axes `extents`, in row-major order: put or add `value` at `coordinates`."""

    extents: Shape
    coordinates: tuple[Index, ...]
    value: Expr
    accumulates: bool = False


@dataclass(frozen=True, eq=False)
class Update(Stage):
    """`base` after `writes`. There is no base where the writes cover everything."""

    base: Expr | None
    writes: tuple[Write, ...]

    def work(self) -> list[tuple[Expr, Size]]:
        work = [(write.value, product(write.extents)) for write in self.writes]
        return work if self.base is None else [(self.base, product(self.shape)), *work]


@dataclass(frozen=True, eq=False)
class Materialised(Map):
    """A map that must be stored: with `strides`, if they are set."""

    strides: Shape | None
    may_alias: bool = False
    """Whether a view of memory that holds something else will do, as it does for a region."""
    into: InMemory | None = None
    """The input that it overwrites."""

    needs_stored_operands = True


@dataclass(frozen=True, eq=False)
class Loop(Stage):
    """Runs `body` once for each step of its one axis. It is read only through its results.

    The body takes the carries, which it overwrites, then one slice of each sequence, and then the
    invariants. It returns one slice of each stack. An operand counts its own dimensions.
    """

    body: TensorProgram
    is_reversed: bool
    initial: tuple[Expr, ...]
    """What the carries start as."""
    sequences: tuple[Expr, ...]
    invariants: tuple[Expr, ...]
    carries: tuple[InMemory, ...]
    stacks: tuple[InMemory, ...]

    needs_stored_operands = True

    @property
    def defines(self) -> list[Stage]:
        return [*self.carries, *self.stacks]

    def work(self) -> list[tuple[Expr, Size]]:
        operands = self.initial + self.sequences + self.invariants
        return [(x, product(y.shape)) for x, y in zip(operands, self.body.inputs, strict=True)]


class Transfer(Enum):
    UPLOAD = auto()
    DOWNLOAD = auto()
    WAIT = auto()
    """For a download to arrive."""


@dataclass(frozen=True, eq=False)
class Call:
    """Work left to PyTorch: a transfer, or else the operator of its origin's node."""

    origin: Origin
    operands: tuple[InMemory | Materialised, ...]
    results: tuple[InMemory, ...]
    binds: frozenset[str]
    """Names of the sizes and scalars that only its results reveal."""
    is_library: bool
    """Chosen for its speed, not for want of a lowering."""
    reason: str = ""
    """Why a fallback is one."""
    transfer: Transfer | None = None


@dataclass(frozen=True, eq=False)
class Region:
    """One use of a body that several parts of the graph share, as its layers may."""

    name: str
    origin: Origin
    body: TensorProgram
    operands: tuple[Stage, ...]
    results: tuple[Stage, ...]
    nodes: Mapping[Any, Any]
    """For each node that the body was lowered from, this region's own."""
    keys: Mapping[Any, Any]
    """Likewise for the source of each key of random numbers."""


@dataclass(frozen=True, eq=False)
class TensorProgram:
    """A whole graph. Its last `saved` outputs only pass to a backward."""

    inputs: tuple[Any, ...]
    """`InMemory`, or in a region's body `Passed`."""
    steps: tuple[Stage | Call | Region, ...]
    outputs: tuple[InMemory | Materialised, ...]
    saved: int
    values: Mapping[Any, Any] = field(default_factory=dict)
    """For nodes of the ATen graph: a `shape`, and `at`, which gives the element at coordinates."""
    conditions: tuple[Any, ...] = ()
    """On sizes. It serves only calls in which each comes out as it did in the example."""
