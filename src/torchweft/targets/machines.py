"""The machine behind each device."""

from __future__ import annotations

from dataclasses import dataclass

from torchweft.core.devices import uses_triton
from torchweft.core.options import Options
from torchweft.ir.machine import Machine
from torchweft.runtime.processor import host_processor
from torchweft.targets.cpu.machine import Cpu
from torchweft.targets.cuda.machine import GPU


@dataclass(frozen=True)
class LocalMachines:
    """This host, and the GPUs that it drives."""

    host: Cpu

    @classmethod
    def of(cls, options: Options, uses_libraries: bool = True) -> LocalMachines:
        return cls(Cpu.of(host_processor(), options, uses_libraries))

    def __call__(self, device: str) -> Machine:
        return GPU if uses_triton(device) else self.host
