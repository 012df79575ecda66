"""From a seed to the source text of a program that eager accepts."""

import warnings
from random import Random

from programs import operators
from programs.compare import load, observe
from programs.draft import EAGER_ERRORS, PRELUDE, Draft, Unsuitable, require

SIZES = (1, 1, 2, 3, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 33, 65, 67, 130)
# Enough elements for threads, tiles and split reductions, along each kind of dimension.
LARGE_SHAPES = ((300_007,), (613, 517), (3, 100_003), (70_001, 5), (7, 129, 331), (5, 33, 47, 41))
MAX_TRIES = 200


def draw_program(seed):
    random = Random(seed)
    is_dynamic, is_large = random.random() < 0.25, random.random() < 0.08
    weights = operators.WEIGHTS | {
        operators.mutate: 40 if random.random() < 0.35 else 0,
        operators.effect: 20 if random.random() < 0.2 else 0,
    }
    with warnings.catch_warnings(action="ignore"):
        while True:
            try:
                draft = Draft(random, calls=2 if is_dynamic else 1)
                draft.add_input(_draw_shapes(random, is_large, draft.calls))
                _draw_body(draft, weights)
                source = _write(draft, seed)
                _require_eager_accepts(source, draft.calls)
                return source
            except Unsuitable:
                continue


def _draw_shapes(random, is_large, calls):
    if is_large:
        shape = random.choice(LARGE_SHAPES)
    else:
        rank = random.choices([0, 1, 2, 3, 4], [1, 5, 22, 14, 5])[0]
        shape = random.choices(SIZES if rank < 4 else SIZES[:-5], k=rank)
        if shape and random.random() < 0.04:
            shape[random.randrange(rank)] = 0
    # Dynamo specialises 0 and 1, so changing those would only make a second graph.
    second = [size + random.choice([1, 2, 6, 9]) if size > 1 else size for size in shape]
    return (tuple(shape), tuple(second))[:calls]


def _draw_body(draft, weights):
    length = draft.random.randint(3, 14)
    for operator in draft.random.choices(list(weights), list(weights.values()), k=MAX_TRIES):
        draft.try_operator(operator)
        if len(draft.lines) == length:
            return
    raise Unsuitable


def _write(draft, seed):
    random = draft.random
    ends = [value for value in draft.values if value.name not in draft.consumed]
    extras = random.choices(draft.values, k=random.choice([0, 0, 1, 2]))
    outputs = [value.name for value in ends[-5:] + extras]
    require(outputs)
    differentiated = range(len(outputs))
    if random.random() < 0.25:
        differentiated = random.sample(differentiated, random.randint(1, len(outputs)))
    parameters = ", ".join(f"x{number}" for number in range(len(draft.inputs)))
    return "\n".join(
        [
            f"# Random program {seed}. To run a saved copy: python -m programs --file FILE",
            PRELUDE,
            "INPUTS = [",
            *(f"    {description!r}," for description in draft.inputs),
            "]",
            f"DYNAMIC = {draft.calls > 1}",
            f"DIFFERENTIATED_OUTPUTS = {sorted(differentiated)}",
            f"\n\ndef program({parameters}):",
            *(f"    {line}" for line in draft.lines),
            f"    return [{', '.join(outputs)}]\n",
        ]
    )


def _require_eager_accepts(source, calls):
    scope = load(source)
    for call in range(calls):
        try:
            observation = observe(scope["program"], scope, call)
        except EAGER_ERRORS as error:
            raise Unsuitable from error
        require(all(tensor.isfinite().all() for tensor in observation.tensors.values()))
