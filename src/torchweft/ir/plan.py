"""A compiled program as plain data: all that running it needs, and what `explain` shows of it.

A plan holds only numbers, strings, tuples and the frozen classes below, so it can be printed and
stored (`ir/plan_formats.py`). The one exception is `Live`. A buffer is known by its position in
`Plan.buffers`. A size is a number, or a formula in the symbols whose values come with each call.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from torchweft.core.records import Summary
from torchweft.ir.formulas import Formula

Size: TypeAlias = int | Formula


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: str
    """As PyTorch names it."""
    element_bytes: int
    size: Size
    device: str
    value: Formula | None = None
    """Set for a host scalar: one number, which the host computes before each run."""


@dataclass(frozen=True)
class View:
    """A buffer as a tensor."""

    buffer: int
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0


@dataclass(frozen=True)
class Fault:
    """What a kernel raises on bad data. `message` may name `{value}` and `{extent}`."""

    exception: Literal["IndexError", "RuntimeError"]
    message: str

    def error(self, value: int, extent: int) -> Exception:
        kind = {"IndexError": IndexError, "RuntimeError": RuntimeError}[self.exception]
        return kind(self.message.format(value=value, extent=extent))


# The steps of any target.


@dataclass(frozen=True)
class Allocate:
    buffers: tuple[int, ...]


@dataclass(frozen=True)
class Free:
    buffers: tuple[int, ...]


@dataclass(frozen=True)
class Transfer:
    """A download gives a tensor that is not yet filled, and a handle. The wait takes both."""

    kind: Literal["upload", "download", "wait"]
    accelerator: str
    operands: tuple[View, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class Constant:
    """An argument such as a dtype, a device or a complex number."""

    kind: str
    text: str


@dataclass(frozen=True)
class Number:
    """An argument that follows the symbols."""

    value: Formula


@dataclass(frozen=True)
class Keywords:
    items: tuple[tuple[str, Any], ...]


@dataclass(frozen=True, eq=False)
class Live:
    """An object of this process, such as a Python function. Its plan runs, but has no bytes."""

    value: Any


@dataclass(frozen=True)
class Result:
    """The tensor at `position` among the leaves of what an operator returns."""

    position: int
    view: View
    dtype: str
    is_opaque: bool = False
    """Whether only other calls read it, so that it is kept in whatever form it comes."""


@dataclass(frozen=True)
class Binding:
    """A symbol whose value only the leaf at `position` of an operator's result reveals."""

    symbol: str
    position: int
    part: Literal["int", "float", "size", "stride"]
    dim: int = 0


@dataclass(frozen=True)
class Call:
    """An operator that runs in PyTorch.

    An argument is None, a number, a string, a `View`, a `Constant`, a `Number`, a `Live`, or a
    tuple or `Keywords` of arguments.
    """

    name: str
    line: str
    operator: str | Live
    arguments: tuple[Any, ...]
    keywords: Keywords
    results: tuple[Result, ...]
    bindings: tuple[Binding, ...] = ()
    copied: tuple[str, ...] | None = None
    """The arguments that it writes. It gets copies of them, which follow its own result."""


# The steps of the CPU.


@dataclass(frozen=True)
class Library:
    """C sources, and the key in the kernel cache of what `processor` built from them."""

    key: str
    processor: str
    vector_bits: int
    l1_bytes: int
    l2_bytes: int
    support: str
    """A digest of the files that the sources include."""
    units: tuple[str, ...]
    routines: tuple[str, ...]


@dataclass(frozen=True)
class Nest:
    """A function of the library. It takes an address for each of `pointers`, and then `sizes`."""

    function: str
    pointers: tuple[tuple[int, Size, Size], ...]
    """Each is a buffer, an offset in elements, and how far that moves on each trip of a loop."""
    sizes: tuple[Size, ...]
    buffers: tuple[int, ...]
    partial: tuple[int, ...]
    """The buffers of which each task writes a slice of its own."""
    faults: tuple[Fault, ...]
    tiled_extent: Size
    steps: Size
    cycles_per_step: float
    least_rows: int
    row_multiple: int
    sortable_steps: Size = 0
    """Of a scatter that can take its outer loop in any order: that loop's extent."""


@dataclass(frozen=True)
class Kernel:
    """Nests that run tile by tile, with all that decides the size of a tile."""

    label: str
    nests: tuple[Nest, ...]
    scratch: tuple[int, ...]
    rows: Size
    cut: Literal["rows", "destinations", "terms"]
    """What tasks share out: rows, the rows that a scatter writes, or the terms of a long sum."""
    streamed_bytes: Size
    cache_bytes: int
    stretch: float
    blocks: Blocks | None
    """Set where tiles cut columns too."""
    trips: Size = 1
    body_length: int = 1
    """How many kernels, from this one on, make up a trip. It is 0 for the later ones of those."""


@dataclass(frozen=True)
class Blocks:
    """The limits of tiles that cut both rows and columns."""

    columns: Size
    most_rows: int
    row_multiple: int
    most_columns: int
    column_multiple: int


@dataclass(frozen=True)
class Segment:
    """Kernels that run as one native call. Buffers that it alone uses lie in the arena."""

    library: str
    threads: int
    serial_cycles: int
    """A kernel with no more work than this runs on one thread."""
    workspace_bytes: int
    kernels: tuple[Kernel, ...]


# The steps of a GPU.


@dataclass(frozen=True)
class Member:
    """One of the kernels that share a launch, which differ only in these."""

    buffers: tuple[int, ...]
    sizes: tuple[Size, ...]
    scalars: tuple[int, ...]
    faults: tuple[Fault, ...]
    programs: Size
    index_bounds: tuple[Size, ...]
    """No index that it computes is larger than the largest of these."""


@dataclass(frozen=True)
class Launch:
    label: str
    function: str
    source: str
    warps: int
    uses_status: bool
    members: tuple[Member, ...]
    written: tuple[int, ...]


@dataclass(frozen=True)
class GraphBoundary:
    """The buffers that cross the boundary of a CUDA graph."""

    taken: tuple[int, ...]
    written: tuple[int, ...]
    """Those of `taken` that it changes."""
    made: tuple[int, ...]
    freed: tuple[int, ...]
    key: tuple[Formula, ...]
    """All that it takes from the host's numbers. Each value of these has a graph of its own."""


@dataclass(frozen=True)
class DeviceRun:
    """Steps on one GPU that need nothing of the host. With `graph`, warm calls replay them."""

    device: str
    steps: tuple[Step, ...]
    lifetimes: tuple[tuple[int, ...], ...]
    """The buffers in the arena. Each is named twice: where its life begins, and where it ends."""
    results: tuple[int, ...]
    """The buffers to allocate before the steps, which outlive them."""
    graph: GraphBoundary | None


Step: TypeAlias = Allocate | Free | Transfer | Call | Segment | Launch | DeviceRun


@dataclass(frozen=True, eq=False)
class Plan:
    buffers: tuple[Buffer, ...]
    tensors: tuple[View, ...]
    """The first buffers are tensors of their own, with these layouts."""
    input_count: int
    """The first of the tensors come from the caller."""
    steps: tuple[Step, ...]
    outputs: tuple[View, ...]
    activations_in: tuple[int, ...] = ()
    """The buffers, in order, in the saved-activation buffer that a backward gets."""
    activations_out: tuple[int, ...] = ()
    """Those in the one that a forward fills."""
    packed_outputs: tuple[int, ...] = ()
    """The positions of `activations_out` among the graph's outputs. `outputs` has the others."""
    libraries: tuple[Library, ...] = ()
    summary: Summary = field(default_factory=Summary)
