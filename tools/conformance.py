"""Run PyTorch's OpInfo samples through Weft and compare outputs, inputs and gradients with eager.

An entry is an operator in float32 (`softmax`), in another dtype (`softmax:bfloat16`) or with
symbolic sizes (`softmax:dynamic`). Every operator has the first kind; a seeded few have the others.
A sample that eager rejects is replaced by another. A failure is ours unless aot_eager shares it.
"""

import argparse
import collections
import contextlib
import copy
import dataclasses
import faulthandler
import functools
import gc
import json
import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from random import Random
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils._pytree import tree_leaves, tree_map_only
from tqdm import tqdm

import torchweft

OPERATORS = {operator.full_name: operator for operator in opinfo.op_db}
OTHER_DTYPES = ("float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool")
SLICE_SIZES = dict.fromkeys(OTHER_DTYPES, 40) | {"dynamic": 80}
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 16e-3}
BASELINE = "aot_eager"
ENTRY_SECONDS = 300

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.name}:{self.variant}" if self.variant else self.name

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.variant) if self.variant in OTHER_DTYPES else torch.float32


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: str  # "passed", "failed", "inherited" (aot_eager fails too) or "skipped"
    cause: str = ""
    compilations: int = 0
    fallbacks: tuple[str, ...] = ()

    @property
    def has_no_fallback(self) -> bool:
        return self.status == "passed" and self.compilations > 0 and not self.fallbacks


def all_entries(seed: int) -> list[Entry]:
    def supported(variant: str) -> list[Entry]:
        entries = [Entry(name, variant) for name in OPERATORS]
        return [e for e in entries if OPERATORS[e.name].supports_dtype(e.dtype, "cpu")]

    entries = supported("")
    for variant, size in SLICE_SIZES.items():
        entries += Random(f"{seed} {variant}").sample(supported(variant), size)
    return entries


def make_runner(entry: Entry) -> Callable[[list[Call]], list[Any]]:
    """All of an entry's samples go in one graph, since compiling is most of the cost."""
    function = OPERATORS[entry.name].get_op()

    def run(calls: list[Call]) -> list[Any]:
        return [function(*args, **kwargs) for args, kwargs in calls]

    return run


def observe(
    run: Callable[..., Any], calls: list[Call], widen: bool = False, seed: int = 0
) -> dict[str, Any]:
    def fresh(tensor: Tensor) -> Tensor:
        # Unlike clone, deepcopy keeps the strides, the offset and the rest of the storage.
        twin = copy.deepcopy(tensor.detach())
        twin = twin.double() if widen and twin.is_floating_point() else twin
        return twin.requires_grad_(tensor.requires_grad)

    calls = tree_map_only(Tensor, fresh, calls)
    inputs = [leaf for leaf in tree_leaves(calls) if isinstance(leaf, Tensor)]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    torch.manual_seed(seed)
    outputs = tree_leaves(run(calls))
    roots = [output for output in outputs if isinstance(output, Tensor) and output.requires_grad]
    gradients = [None] * len(leaves)
    if roots and leaves:
        generator = torch.Generator().manual_seed(0)
        steps = [torch.randint(-64, 65, root.shape, generator=generator) for root in roots]
        cotangents = [(step / 32).to(root) for step, root in zip(steps, roots, strict=True)]
        gradients = list(torch.autograd.grad(roots, leaves, cotangents, allow_unused=True))
    groups = {"output": outputs, "gradient": gradients, "input after the call": inputs}
    return {f"{kind} {n}": value for kind in groups for n, value in enumerate(groups[kind])}


def draw_calls(entry: Entry, count: int, seed: int, device: str) -> tuple[list[Call], bool]:
    """Samples that eager accepts, and whether any of them draws random numbers."""
    operator = OPERATORS[entry.name]
    differentiable = (
        operator.supports_autograd
        and entry.dtype.is_floating_point
        and entry.dtype in operator.supported_backward_dtypes(device)
    )
    random_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    torch.manual_seed(0)
    unused_state = random_state()
    torch.manual_seed(seed)
    samples = list(operator.sample_inputs_func(operator, device, entry.dtype, differentiable))
    Random(f"{seed} {entry}").shuffle(samples)
    calls, is_random = [], False
    for sample in samples:
        call = ((sample.input, *sample.args), sample.kwargs)
        with contextlib.suppress(Exception):
            observe(make_runner(entry), [call])
            calls.append(call)
            is_random |= not torch.equal(random_state(), unused_state)
        if len(calls) == count:
            break
    return calls, is_random


def is_as_accurate(ours: Tensor, eager: Tensor, truth: Tensor) -> bool:
    """Whether every element is eager's, or about as near to the float64 result as eager comes."""

    def largest_finite(tensor: Tensor) -> float:
        return tensor.abs().nan_to_num(0, 0, 0).max().item()

    noise, scale = largest_finite(eager - truth), largest_finite(truth)
    allowed = 4 * noise + 4 * torch.finfo(eager.dtype).eps * scale
    agrees = ours.isclose(eager, rtol=TOLERANCES[eager.dtype], atol=0, equal_nan=True)
    return bool((agrees | ((ours - truth).abs() <= allowed)).all())


def compare(entry: Entry, calls: list[Call], ours: dict[str, Any]) -> None:
    run = make_runner(entry)
    eager = observe(run, calls)
    in_float64 = functools.cache(lambda: observe(run, calls, widen=True))
    reseeded = functools.cache(lambda: observe(run, calls, seed=1))
    assert ours.keys() == eager.keys(), "the number of outputs differs"
    for name, expected in eager.items():
        actual = ours[name]
        if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=f"{name} differs")
            continue
        found, wanted = ((t.dtype, list(t.shape), t.requires_grad) for t in (actual, expected))
        assert found == wanted, f"{name} is {found}, in eager {wanted}"
        if OPERATORS[entry.name].has_nondeterministic_output:
            continue
        tolerance = TOLERANCES.get(expected.dtype.to_real(), 0)
        try:
            torch.testing.assert_close(
                actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True
            )
        except AssertionError as error:
            # Random numbers differ between dtypes, so float64 has no opinion on them.
            with contextlib.suppress(RuntimeError, KeyError):
                is_random = not expected.allclose(reseeded()[name], 0, 0, equal_nan=True)
                if not is_random and is_as_accurate(actual, expected, in_float64()[name]):
                    continue
            raise AssertionError(f"{name}: {error}") from None


def attempt(entry: Entry, calls: list[Call], is_random: bool, backend: str) -> Outcome:
    torch.compiler.reset()
    # A graph break would run the operator in eager and count it as ours.
    settings = {"fullgraph": True, "dynamic": entry.variant == "dynamic"}
    try:
        if backend == "weft":
            options = {"eager_random": True} if is_random else {}
            compiled = torchweft.compile(make_runner(entry), **settings, **options)
        else:
            compiled = torch.compile(make_runner(entry), backend=backend, **settings)
        compare(entry, calls, observe(compiled, calls))
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        return Outcome("failed", " ".join(f"{type(cause).__name__}: {cause}".split())[:200])
    if backend != "weft":
        return Outcome("passed")
    report = torchweft.explain(compiled)
    return Outcome("passed", "", report.compilations, tuple(sorted(set(report.fallbacks))))


def judge(entry: Entry, arguments: argparse.Namespace) -> Outcome:
    calls, is_random = draw_calls(entry, arguments.samples, arguments.seed, arguments.device)
    if not calls:
        return Outcome("skipped", "eager accepts no sample")
    together = attempt(entry, calls, is_random, arguments.backend)
    if together.status == "passed" or attempt(entry, calls, is_random, BASELINE).status == "passed":
        return together
    # One sample that defeats PyTorch must not excuse our failure on another.
    for call in calls if len(calls) > 1 else []:
        if attempt(entry, [call], is_random, BASELINE).status == "passed":
            alone = attempt(entry, [call], is_random, arguments.backend)
            if alone.status == "failed":
                return alone
    return Outcome("inherited", together.cause)


def serve(connection: Connection, arguments: argparse.Namespace) -> None:
    faulthandler.enable()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    # After each compilation Dynamo floods the processor's caches, to time its guards for a log.
    mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0).start()
    # OpInfo wraps random operators in a reseeding that Dynamo cannot trace; `observe` seeds them.
    with mock.patch.object(opinfo, "wrapper_set_seed", lambda op, *args, **kw: op(*args, **kw)):
        while True:
            entry = connection.recv()
            faulthandler.dump_traceback_later(ENTRY_SECONDS, exit=True)
            connection.send(judge(entry, arguments))


def judge_all(
    entries: list[Entry], arguments: argparse.Namespace
) -> Iterator[tuple[Entry, Outcome]]:
    """Each worker has one entry at a time, so its death is that entry's failure."""
    context = multiprocessing.get_context("spawn" if arguments.device == "cuda" else "fork")
    gc.freeze()  # A collection in a forked worker would walk, and so copy, all of OpInfo.
    waiting, busy = collections.deque(entries), {}
    while waiting or busy:
        while waiting and len(busy) < arguments.jobs:
            connection, theirs = context.Pipe()
            worker = context.Process(target=serve, args=(theirs, arguments), daemon=True)
            worker.start()
            theirs.close()
            connection.send(waiting[0])
            busy[connection] = worker, waiting.popleft()
        for connection in wait(list(busy)):
            worker, entry = busy.pop(connection)
            try:
                yield entry, connection.recv()
            except EOFError:
                worker.join()
                yield entry, Outcome("failed", f"crashed or hung (exit code {worker.exitcode})")
                continue
            if waiting:
                connection.send(waiting[0])
                busy[connection] = worker, waiting.popleft()
            else:
                worker.terminate()
                worker.join()
    gc.unfreeze()  # Triton would report what is still frozen at exit as a leak.


def print_report(outcomes: dict[Entry, Outcome]) -> None:
    for status, title in (("inherited", f"Failing with {BASELINE} too"), ("failed", "Failed")):
        lines = [f"  {entry}: {o.cause}" for entry, o in outcomes.items() if o.status == status]
        if lines:
            print(f"{title}:", *sorted(lines), "", sep="\n")
    row = "{:10}{:>9}{:>8}{:>13}{:>8}{:>16}{:>9}".format
    print(row("", "entries", "passed", "no fallback", "failed", f"{BASELINE} too", "skipped"))
    for variant in ("", *SLICE_SIZES, "all"):
        group = [o for entry, o in outcomes.items() if variant in (entry.variant, "all")]
        counts = collections.Counter(outcome.status for outcome in group)
        native = sum(outcome.has_no_fallback for outcome in group)
        rest = (counts[status] for status in ("failed", "inherited", "skipped"))
        if group:
            print(row(variant or "float32", len(group), counts["passed"], native, *rest))


def parse_entry(text: str) -> Entry:
    name, _, variant = text.partition(":")
    if name not in OPERATORS or variant not in ("", *SLICE_SIZES):
        raise argparse.ArgumentTypeError(f"no entry is called {text!r}")
    return Entry(name, variant)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", type=parse_entry, metavar="NAME", help="these entries")
    parser.add_argument("--slice", type=positive, metavar="N", help="a seeded choice of N entries")
    parser.add_argument("--jobs", type=positive, default=os.cpu_count(), metavar="N")
    parser.add_argument("--samples", type=positive, default=3, metavar="N", help="for each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--backend", default="weft")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every outcome here too")
    arguments = parser.parse_args()

    entries = arguments.only or all_entries(arguments.seed)
    if arguments.slice:
        entries = Random(arguments.seed).sample(entries, min(arguments.slice, len(entries)))
    outcomes = {}
    for entry, outcome in tqdm(judge_all(entries, arguments), total=len(entries), disable=None):
        outcomes[entry] = outcome
        if outcome.status == "failed":
            tqdm.write(f"{entry} failed", file=sys.stderr)
    print_report(outcomes)
    if arguments.json:
        records = {str(entry): dataclasses.asdict(outcome) for entry, outcome in outcomes.items()}
        arguments.json.write_text(json.dumps(records, indent=1, sort_keys=True) + "\n")
    return 1 if any(outcome.status == "failed" for outcome in outcomes.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
