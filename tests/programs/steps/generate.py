"""Draws a training step as Python source. A statement stays only if eager can run it."""

import random
import re
import textwrap
from dataclasses import dataclass, field

from programs.steps import statements
from programs.steps.observe import runs_in_eager

_SOURCE = """\
import copy
import weakref

import numpy as np
import torch
import torch.nn.functional as F
from programs.steps.props import Scale, Skip, in_thread
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.utils.checkpoint import checkpoint

# `say` logs Python values, `see` tensors as they are now, and `hold` as they are after the call.
ENTRY, OPTIONS = {entry!r}, {options!r}
CALLS = {calls}  # The `i` of each. A negative one has a bad label.
ROWS = {rows}
WATCHED_EVERY = {watched_every}

net, head = {model}, nn.Linear(4, 4)
first, gain = next(net.parameters()), nn.Parameter(torch.rand(4))
optimizers = [{optimizers}]
buffer, array = torch.zeros(4), np.zeros(4)
buffer_tail, gain_alias, shared = buffer[2:], gain.detach(), torch.from_numpy(array)
kept, history, handles = {{}}, [], []


def restart():
    kept.update(plain=torch.zeros(4), graph=torch.zeros(4), total=torch.zeros(()), loss=None)
    kept.update(array=np.zeros(4))
    history.clear()


def step(x, labels, i):
{body}
"""
_START = "a = net(x)\nb, c = head(a), x\nloss = b.square().mean()"
_END = "loss = loss + (a * gain + b + c).tanh().mean()"
_LABELS = 'say("labels")\nloss = loss + F.cross_entropy(b, labels)'
_ZERO = "for optimizer in optimizers:\n    optimizer.zero_grad({})"
_UPDATE = "for optimizer in optimizers:\n    optimizer.step()"
_RETURNS = [
    "loss",
    "loss",
    "loss.detach()",
    "loss.item()",
    "None",
    "loss, a",
    "{'b': b[0], 'x': x}",
]
_CONDITIONS = ["i == 5", "i == 6", "i >= 5", "i >= 6", "0 <= i < 5", "i % 2 == 0", "i in (4, 6, 8)"]
_CALLS = 10
_SIZES = [[3] * 10] * 4 + [[3, 3, 3, 3, 5, 5, 6, 2, 3, 7], [3, 5, 6, 7, 5, 3, 2, 1, 6, 3]]

_ANYWHERE = statements.READS + statements.CONTAINERS + statements.CARRIED
_POOLS = {
    "before": [statements.ON_WEIGHTS],
    "forward": [
        *[statements.ARITHMETIC, statements.READS, statements.WRITES, statements.AUTOGRAD] * 2,
        statements.CONTAINERS,
        statements.CARRIED,
    ],
    "loss": [statements.READS, statements.AUTOGRAD, statements.WRITES],
    "gradients": [statements.ON_GRADIENTS] * 2 + [_ANYWHERE, statements.AUTOGRAD],
    "after": [statements.ON_WEIGHTS] * 2 + [_ANYWHERE, statements.WRITES],
}
_PLACES = ["before", *["forward"] * 7, "loss", "loss", "gradients", "gradients", "after", "after"]


@dataclass
class _Draft:
    settings: dict
    skeleton: list[str]
    """Statements, and the names of the places where more may go."""
    places: dict[str, list[str]] = field(default_factory=lambda: {name: [] for name in _POOLS})

    def source(self):
        lines = [line for part in self.skeleton for line in self.places.get(part, [part])]
        return _SOURCE.format(body=textwrap.indent("\n".join(lines), "    "), **self.settings)


def draw_step(seed):
    rng = random.Random(seed)
    draws, has_bad_label = rng.random() < 0.2, rng.random() < 0.12
    draft = _Draft(_settings(rng, draws, has_bad_label), _skeleton(rng, has_bad_label))
    wanted = rng.randint(3, 9)
    for _ in range(3 * wanted):
        place = rng.choice(_PLACES)
        draft.places[place].append(_statement(rng, place, draws, has_bad_label))
        if not runs_in_eager(draft.source()):
            draft.places[place].pop()
        elif not (wanted := wanted - 1):
            break
    return draft.source()


def _settings(rng, draws, has_bad_label):
    entry = rng.choice(["compile_step", "compile_step", "training"])
    options = {"eager_random": True} if draws else {}
    if rng.random() < 0.1:
        options["dynamic"] = rng.random() < 0.7
    calls = [*range(_CALLS)]
    if has_bad_label:
        calls[rng.randint(4, 7)] = -2
    groups = rng.choice(
        [["[*net.parameters(), gain, *head.parameters()]"]] * 2
        + [["net.parameters()", "[gain, *head.parameters()]"]]
    )
    return {
        "entry": entry,
        "options": options,
        "calls": calls,
        "rows": rng.choice(_SIZES),
        # Under `training()` a look at the state is itself a cut.
        "watched_every": rng.choice([1, 5]) if entry == "training" and not has_bad_label else 1,
        "model": rng.choice(statements.MODELS + statements.RANDOM_MODELS * 3 * draws),
        "optimizers": ", ".join(
            rng.choice(statements.OPTIMIZERS).replace("WEIGHTS", group) for group in groups
        ),
    }


def _skeleton(rng, has_bad_label):
    zero = _ZERO.format(rng.choice(["", "", "set_to_none=False"]))
    forward = ["before", _START, "forward", _END, *[_LABELS] * has_bad_label, "loss"]
    backward = ["loss.backward()", "gradients"]
    middle = rng.choice(
        [
            [zero, *forward, *backward, _UPDATE],
            [*forward, zero, *backward, _UPDATE],
            [*forward, *backward, _UPDATE, zero],
            [*forward, *backward, _under("i % 2 == 0", f"{_UPDATE}\n{zero}")],
        ]
    )
    return [*middle, "after", f"return {rng.choice(_RETURNS)}"]


def _statement(rng, place, draws, has_bad_label):
    pool, condition = rng.choice(_POOLS[place]), None
    if rng.random() < 0.35:
        condition = rng.choice(_CONDITIONS)
    if draws and place == "forward" and rng.random() < 0.4:
        pool = statements.RANDOM
    elif place != "before" and rng.random() < 0.04:
        pool, condition = statements.LEAVING, rng.choice(["i == 5", "i in (4, 6, 8)"])
    names = {
        "P": rng.choice("abc"),
        "Q": rng.choice("abc"),
        "W": rng.choice(statements.WEIGHTS),
        "NUMBER": rng.choice(statements.NUMBERS),
        "INDEX": rng.choice(statements.INDICES),
    }
    text = re.sub(r"\b[A-Z]+\b", lambda word: names.get(word[0], word[0]), rng.choice(pool))
    text = _under(condition, text) if condition else text
    # Python may run on past a bad label, and `restart` cannot undo all that it might do there.
    if has_bad_label and place not in ("before", "forward") and _outlives_the_call(text):
        return _under("i >= 0", text)
    return text


def _outlives_the_call(text):
    return bool(re.search(r"handles|array|buffer|shared|requires_grad_|train\(|\"lr\"|\bx\b", text))


def _under(condition, text):
    return f"if {condition}:\n{textwrap.indent(text, '    ')}"
