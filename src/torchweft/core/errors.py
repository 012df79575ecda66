"""The errors that Weft raises on its own account."""


class WeftError(RuntimeError):
    """Base of every error below."""


class ToolchainError(WeftError):
    """The C compiler is missing or failed, or the kernel cache cannot be used."""


class CaptureError(WeftError):
    """The program does something that a compiled graph cannot repeat."""


class SavedStepError(WeftError):
    """A step cannot be saved, or a saved one cannot be loaded or cannot go on."""


class PlanError(WeftError):
    """A plan cannot be stored, or a stored one is damaged or cannot run in this process."""


class UnserialisablePlan(PlanError):
    """A plan holds an object of this process. It runs, but it has no form as bytes."""


class WrongResult(WeftError):
    """An operator returned another shape or type than its fake implementation did."""

    found = expected = ""


class Unsavable(Exception):
    """Never reaches the user: `save` raises `SavedStepError` with this cause."""


class Untraceable(Exception):
    """Never reaches the user: a front door runs the graph in PyTorch, or raises `CaptureError`."""


class InternalError(WeftError):
    """A fault in Weft itself. The message names a script that repeats it."""
