"""Tensor programs and loop programs as typed text."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from torchweft.ir import expr as ex
from torchweft.ir import index as ix
from torchweft.ir import loops, stages
from torchweft.ir.index import Index, Shape


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _loops(extents: Shape, first: int = 0) -> str:
    return _listed(f"i{first + n} < {extent}" for n, extent in enumerate(extents)) or "once"


class _Body:
    """Gives each operation a line and a name, as a shared value must be printed once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[ex.Expr, str] = {}

    def __call__(self, root: ex.Expr) -> str:
        for expr in ex.walk(root):
            if expr not in self._names:
                self._names[expr] = self._define(expr)
        return self._names[root]

    def index(self, index: Index) -> str:
        return ix.show(index, self._atom)

    def _atom(self, atom: ix.Atom) -> str:
        if isinstance(atom, ex.Indirect):
            return f"indirect({self(atom.value)}, {atom.extent})"
        return str(atom)

    def _define(self, expr: ex.Expr) -> str:
        operands = _listed([*map(self, expr.args), *map(self.index, expr.indices)])
        match expr:
            case ex.Const():
                return str(expr.value)
            case stages.Read():
                return f"{expr.stage.name}[{operands}]"
            case ex.Load():
                return f"{expr.buffer.name}[{operands}]"
            case ex.Within():
                text = f"0 <= {operands} < {expr.extent}"
            case ex.Apply():
                text = f"{expr.op}({operands})"
            case _:
                text = f"{type(expr).__name__.lower()}({operands})"
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name}: {expr.dtype} = {text}")
        return name


def _declared(stage: stages.Stage) -> str:
    return f"{stage.name}: {stage.dtype or 'opaque'}[{_listed(stage.shape)}]"


def _trips(loop: stages.Loop) -> str:
    return f"{loop.shape[0]} trips{' in reverse' * loop.is_reversed}"


def _region(region: stages.Region, shown: dict[stages.TensorProgram, str]) -> Iterator[str]:
    """Its body is shown where it is first used."""
    name = shown.setdefault(region.body, region.name)
    operands = _listed(operand.name for operand in region.operands)
    yield f"{_listed(map(_declared, region.results))} = region {name}({operands})"
    if name == region.name:
        yield from _indented(show_tensor_program(region.body).splitlines())


def _stage(stage: stages.Stage | stages.Call) -> Iterator[str]:
    if isinstance(stage, stages.Call):
        operands = _listed(operand.name for operand in stage.operands)
        results = _listed(map(_declared, stage.results)) or "_"
        yield f"{results} = call {stage.origin.operator}({operands})"
        return
    if isinstance(stage, stages.Loop):
        operands = _listed(map(_Body(), stage.initial + stage.sequences + stage.invariants))
        yield f"{_listed(map(_declared, stage.defines))} = loop({operands}) for {_trips(stage)}:"
        yield from _indented(show_tensor_program(stage.body).splitlines())
        return
    body, rank = _Body(), len(stage.shape)
    match stage:
        case stages.Map():
            result = body(stage.body)
        case stages.Reduce():
            value = body(stage.body)
            body.lines.append(f"fold {stage.op}({value}) over {_loops(stage.folded, rank)}")
            result = body(stage.finish)
        case stages.Unrolled():
            each = (f"[{_listed(at)}] = {body(value)}" for at, value in stage.elements.items())
            result = f"{_listed(each)} for {_loops(stage.extents)}, the last {stage.folded} summed"
        case stages.Cumulative():
            result = f"running {stage.op}({body(stage.body)}) along i{stage.dim}"
        case stages.Contract():
            result = f"sum {body(stage.left)} * {body(stage.right)} over i3 < {stage.depth}"
            if isinstance(stage, stages.GroupedContract):
                result += f", with i{3 if stage.cuts_depth else 1} cut at {body(stage.ends)}"
        case stages.Update():
            result = "uninitialised" if stage.base is None else body(stage.base)
            for write in stage.writes:
                at, sign = _listed(map(body.index, write.coordinates)), "+" * write.accumulates
                result += f", then [{at}] {sign}= {body(write.value)} for {_loops(write.extents)}"
        case stages.Attend():
            operands = _listed(f"{role}={body(value)}" for role, value in stage.operands.items())
            results = _listed(_declared(result) for result, _ in stage.results.values())
            result = f"attend({operands}) into {results}"
        case stages.HostScalar():
            result = f"host({stage.source})"
    yield f"{_declared(stage)} =  # {stage.origin.operator}"
    yield from _indented([*body.lines, result])


def show_tensor_program(program: stages.TensorProgram) -> str:
    lines, shown = list[str](), dict[stages.TensorProgram, str]()
    for step in program.steps:
        lines += _region(step, shown) if isinstance(step, stages.Region) else _stage(step)
    lines.append(f"return {_listed(output.name for output in program.outputs)}")
    return "\n".join([f"def stages({_listed(map(_declared, program.inputs))}):", *_indented(lines)])


def _view(view: loops.View) -> str:
    return f"{view.buffer.name}: {view.buffer.dtype}[{_listed(view.shape)}]"


def _nest(nest: loops.Nest) -> Iterator[str]:
    body = _Body()
    for store in nest.stores:
        value = body(store.value)
        if isinstance(store, loops.Fold):
            body.lines.append(f"fold {store.op}({value}) over the last {nest.folded} loops")
            value = body(store.finish)
        elif isinstance(store, loops.Running):
            value = f"running {store.op}({value})"
        adds = isinstance(store, loops.Scatter) and store.accumulates
        sign = " +=" if adds else f": {store.target.dtype} ="
        body.lines.append(f"{body(store.target)}{sign} {value}")
    tiled = _listed(f"i{position}" for position in nest.tiled_loops) or "nothing"
    yield f"for {_loops(nest.extents)}:  # {nest.title}, vector i{nest.vector}, tiles cut {tiled}"
    yield from _indented(body.lines)


def _steps(steps: Iterable[loops.Step]) -> Iterator[str]:
    for trip, run in itertools.groupby(steps, lambda x: isinstance(x, loops.Kernel) and x.trip):
        lines = [line for step in run for line in _step(step)]
        yield from [f"for trip < {trip.extent}:", *_indented(lines)] if trip else lines


def _step(step: loops.Step) -> Iterator[str]:
    if isinstance(step, loops.Loop):
        yield f"for trip < {step.trip.extent}:"
        windows = (f"{name.name} = &{_Body()(start)}" for name, start in step.windows.items())
        yield from _indented([*windows, *_steps(step.body.steps)])
    elif isinstance(step, loops.Extern):
        operands = _listed(view.buffer.name for view in step.operands)
        results = _listed(map(_view, step.results)) or "_"
        yield f"{results} = call {step.call.origin.operator}({operands})"
    elif isinstance(step, loops.Kernel):
        columns = "" if step.columns is None else f" and {step.columns} columns"
        scratch = _listed(buffer.name for buffer in step.scratch) or "none"
        yield f"for each tile of {step.rows} rows{columns}:  # scratch: {scratch}"
        yield from _indented(line for nest in step.nests for line in _nest(nest))
    else:
        yield from _nest(step)


def show_program(program: loops.Program) -> str:
    lines = [*_steps(program.steps), f"return {_listed(map(_view, program.outputs))}"]
    return "\n".join([f"def program({_listed(map(_view, program.inputs))}):", *_indented(lines)])
