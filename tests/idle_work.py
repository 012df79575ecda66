"""Work that checks nothing, which a process that runs tests can do without."""

import atexit
import gc


def skip_idle_work():
    """Call it once the imports are done."""
    from torch._dynamo import guards  # Not before `conftest` has set Triton up.

    # The imports leave many objects, which every full collection would walk again.
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton reports whatever is still frozen then as a leak.
    gc.set_threshold(50_000)
    # After each compilation Dynamo floods the processor's caches, to time its guards for a log.
    guards.profile_guard_manager = lambda *_: 0.0
