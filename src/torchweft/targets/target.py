"""The interface between the compiler and one kind of device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from torchweft.core.jobs import Jobs
from torchweft.core.options import Options
from torchweft.ir import plan
from torchweft.ir.buffer import Buffer
from torchweft.ir.loops import Extern, Kernel, Nest, Program
from torchweft.ir.machine import Machine
from torchweft.runtime.frame import StepLoaders
from torchweft.targets.bench import Bench
from torchweft.targets.buffers import BufferTable


@dataclass(frozen=True)
class Use:
    """What a program is compiled for."""

    is_standalone: bool = False
    """It should run without PyTorch, so it calls no library for speed alone."""


@dataclass(frozen=True)
class Target(ABC):
    machine: Machine
    """Its costs and microkernels, which are all that the passes see of it."""

    loaders: ClassVar[StepLoaders]
    """For its steps in a plan. They need no instance, because a plan holds all its settings."""

    @classmethod
    @abstractmethod
    def local(cls, options: Options, use: Use) -> Self:
        """For the hardware at hand."""

    @abstractmethod
    def generate(self, kernels: Sequence[Kernel], program: Program) -> Code:
        """Writes the source of those of the program's kernels that are this target's."""

    def prepare(self, jobs: Jobs, nests: Iterable[Nest] = ()) -> None:
        """May begin to build what these nests call, and what most programs do, while passes run."""
        return None

    def encloses(self, call: Extern) -> bool:
        """Whether a call with results on its device may be among the steps that `enclose` takes."""
        return False

    def enclose(
        self, device: str, steps: Sequence[plan.Step], table: BufferTable
    ) -> Sequence[plan.Step]:
        """Takes the steps that a device runs with no help from another, and may wrap them."""
        return steps


class Code(ABC):
    """What a target wrote for one program."""

    @abstractmethod
    def source(self, kernels: Sequence[Kernel]) -> str:
        """For people to read."""

    def build(self, jobs: Jobs | None = None) -> tuple[plan.Library, ...]:
        """Compiles whatever must be compiled before a launch."""
        return ()

    def reordered(self, program: Program) -> Program:
        """With its kernels in an order that launches better."""
        return program

    def launches(self, kernels: Sequence[Kernel]) -> Sequence[Sequence[Kernel]]:
        """Cuts a run of its kernels into those that start together."""
        return [kernels]

    def buffers(self, kernel: Kernel) -> Sequence[Buffer]:
        """Those that need memory."""
        return kernel.buffers

    @abstractmethod
    def step(self, kernels: Sequence[Kernel], labels: list[str], table: BufferTable) -> plan.Step:
        """The step of a plan for one of `launches`."""

    def arena_bytes(self, step: plan.Step, table: BufferTable) -> int:
        """What that step needs at the sizes of the example call."""
        return 0

    @abstractmethod
    def identity(self, kernel: Kernel) -> object:
        """The kernel's code and the hardware, as plain values, for the key of what tuning finds."""

    @abstractmethod
    def bench(self, kernel: Kernel) -> Bench: ...
