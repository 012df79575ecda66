"""`make test` builds one vector width, and `make test-processors` takes each in turn."""

import pytest

from torchweft.runtime.processor import host_processor

WIDTHS = (128, 256, 512)


def at_width(bits, value):
    """The value as a parameter of a test that builds vectors of that many bits."""
    is_ours = bits == host_processor().vector_bits
    return pytest.param(value, marks=() if is_ours else pytest.mark.other_width)
