"""The errors that Weft raises on its own account."""


class WeftError(RuntimeError):
    """Base of every error below."""


class ToolchainError(WeftError):
    """The C compiler is missing or failed, or the kernel cache cannot be used."""


class CaptureError(WeftError):
    """The program does something that a compiled graph cannot repeat."""


class SavedStepError(WeftError):
    """A step cannot be saved, or a saved one cannot be loaded or cannot go on."""


class Unsavable(Exception):
    """Never reaches the user: `save` raises `SavedStepError` with this cause."""


class Untraceable(Exception):
    """Never reaches the user: a front door runs the graph in PyTorch, or raises `CaptureError`."""


class InternalError(WeftError):
    """A fault in Weft itself. The message names a script that repeats it."""
