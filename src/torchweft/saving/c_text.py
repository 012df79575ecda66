"""Values as text in C."""

from __future__ import annotations

from collections.abc import Sequence

import torch

C_TYPES = {
    torch.bool: "uint8_t",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "uint16_t",
    torch.bfloat16: "uint16_t",
    torch.float32: "float",
    torch.float64: "double",
}


def c_string(text: str) -> str:
    """A literal in printable ASCII, which is safe in a `//` comment too."""
    return '"' + "".join(map(_escaped, text.encode(errors="replace"))) + '"'


def _escaped(byte: int) -> str:
    if chr(byte) in '"\\?':
        return f"\\{chr(byte)}"
    return chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"


def sizes(numbers: Sequence[int], factor: int = 1) -> str:
    return f"SIZES({', '.join(str(n * factor) for n in numbers)})" if numbers else "0"
