"""Whether the value of a call is returned and nothing else, read from its callers' bytecode.

`float(loss)` must give a plain float, so no stand-in can see what Python does with it.
"""

from __future__ import annotations

import dis
from types import CodeType, FrameType

from torchweft.frontend.origins import Author, author_of_file

_KEEPS_OR_TESTS = ("STORE", "JUMP", "COPY", "FOR_ITER", "YIELD", "COMPARE")


def is_only_returned(frame: FrameType | None, outermost: CodeType) -> bool:
    """Of the call that each of the user's frames is making, up to a frame of `outermost`."""
    while frame and frame.f_code is not outermost:
        is_users = author_of_file(frame.f_code.co_filename) is Author.USER
        if is_users and not _reaches_return([*dis.get_instructions(frame.f_code)], frame.f_lasti):
            return False
        frame = frame.f_back
    return True


def _reaches_return(code: list[dis.Instruction], offset: int) -> bool:
    """It may pass through a local variable that is read once."""
    current = [step for step in code if step.offset <= offset][-1]
    rest = code[code.index(current) + 1 + (current.opname == "PRECALL") :]
    if rest[0].opname == "STORE_FAST":
        name = rest[0].argval
        uses = [
            step
            for step in code
            if "FAST" in step.opname
            and step.opname != "STORE_FAST"
            and (step.argval == name or (type(step.argval) is tuple and name in step.argval))
        ]
        return len(uses) == 1 and uses[0] in rest and _reaches_return(code, uses[0].offset)
    ends = (
        x.opname for x in rest if any(word in x.opname for word in ("RETURN", *_KEEPS_OR_TESTS))
    )
    return next(ends, None) == "RETURN_VALUE"
