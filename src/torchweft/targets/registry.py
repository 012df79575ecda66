"""Every target, and which of them a device has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torchweft.core.devices import HOST, target_name
from torchweft.core.options import Options
from torchweft.ir.machine import Machine
from torchweft.ir.plan import Plan
from torchweft.runtime.executable import Executable
from torchweft.runtime.frame import StepLoaders
from torchweft.targets.cpu.target import CpuTarget
from torchweft.targets.cuda.target import CudaTarget
from torchweft.targets.target import Target, Use

TARGETS: Mapping[str, type[Target]] = {"cpu": CpuTarget, "cuda": CudaTarget}


@dataclass(frozen=True)
class Targets:
    """One program may span the host and a GPU, so the compiler holds a target of each kind."""

    by_name: Mapping[str, Target]

    @classmethod
    def local(cls, options: Options | None = None, use: Use | None = None) -> Targets:
        settings = options or Options(), use or Use()
        return cls({name: kind.local(*settings) for name, kind in TARGETS.items()})

    def on(self, device: str) -> Target:
        """A device with no target gets no kernel, and the host calls PyTorch for it."""
        return self.by_name[target_name(device) or HOST]

    def machine(self, device: str) -> Machine:
        return self.on(device).machine


def load(plan: Plan, overrides: StepLoaders | None = None) -> Executable:
    """Makes a plan callable, with no pass run again."""
    loaders = {step: load for kind in TARGETS.values() for step, load in kind.loaders.items()}
    return Executable(plan, {**loaders, **(overrides or {})})
