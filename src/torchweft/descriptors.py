"""The values that say what each input and output of an exported graph is."""

from torchweft.core.descriptors import (
    Buffer,
    Descriptor,
    Gradient,
    Input,
    Mutation,
    Output,
    Parameter,
    Part,
    Tangent,
    Token,
)

__all__ = [
    "Buffer",
    "Descriptor",
    "Gradient",
    "Input",
    "Mutation",
    "Output",
    "Parameter",
    "Part",
    "Tangent",
    "Token",
]
