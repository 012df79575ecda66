"""Inside a kernel, nests with the same loops become one, and pass values on in registers."""

from __future__ import annotations

from dataclasses import replace

from torchweft.ir import expr as ex
from torchweft.ir.buffer import Buffer
from torchweft.ir.dependences import conflicts
from torchweft.ir.loops import Fold, Kernel, Nest, Program, Step, Store
from torchweft.schedule.loop_splitting import split_loops
from torchweft.schedule.short_loops import with_long_loops

# Past this a loop body runs out of registers, and takes long to compile.
_LARGEST_BODY = 120
_FURTHEST_MOVE = 8


def merge_nests(program: Program) -> Program:
    steps = [
        replace(step, nests=_merged(step.nests)) if isinstance(step, Kernel) else step
        for step in program.steps
    ]
    needed = {view.buffer for view in program.inputs + program.outputs}
    kept: list[Step] = []
    for step in reversed(steps):
        if not isinstance(step, Kernel):
            needed.update(step.buffers)
            kept.append(step)
        elif nests := _without_dead_stores(step.nests, needed):
            if step.columns is None:
                nests = tuple(part for nest in nests for part in with_long_loops(nest))
            kept.append(replace(step, nests=nests))
    return replace(program, steps=tuple(reversed(kept)))


def _without_dead_stores(nests: tuple[Nest, ...], needed: set[Buffer]) -> tuple[Nest, ...]:
    kept = []
    for nest in reversed(nests):
        if stores := tuple(store for store in nest.stores if store.target.buffer in needed):
            is_whole = stores == nest.stores or type(nest) is not Nest
            kept.append(nest if is_whole else replace(nest, stores=stores))
            needed.update(kept[-1].read)
    return tuple(reversed(kept))


def _merged(nests: tuple[Nest, ...]) -> tuple[Nest, ...]:
    done: list[Nest] = []
    for nest in nests:
        for place in reversed(range(len(done))[-_FURTHEST_MOVE:]):
            if merged := _merge(done[place], nest):
                done[place] = merged
                break
            if conflicts(done[place], nest):
                done.append(nest)
                break
        else:
            done.append(nest)
    return tuple(done)


def _walks_in_order(nest: Nest) -> bool:
    """Whether tiles cut it as they would cut an elementwise nest with the same loops."""
    return nest.vector == len(nest.extents) - 1 and nest.tiled_loops[:1] == (0,)


def _on_the_same_loops(first: Nest, second: Nest) -> tuple[Nest, Nest, Nest] | None:
    """Both nests, and the one whose loops they now have."""
    if not all(
        type(n) is Nest and {type(s) for s in n.stores} <= {Store, Fold} for n in (first, second)
    ):
        return None
    if first.folded and second.folded:
        shapes = {
            (n.extents, n.folded, n.vector, n.tiled_loops, n.is_split) for n in (first, second)
        }
        return (first, second, first) if len(shapes) == 1 else None
    model, other = sorted((first, second), key=lambda n: (n.is_map, -len(n.extents)))
    fitted = other.is_map and _walks_in_order(model) and split_loops(other, model.extents)
    if not fitted:
        return None
    return (model, fitted, model) if model is first else (fitted, model, model)


def _merge(first: Nest, second: Nest) -> Nest | None:
    if len(first.nodes) + len(second.nodes) > _LARGEST_BODY or set(first.buffers).isdisjoint(
        second.buffers
    ):
        return None
    if (fitted := _on_the_same_loops(first, second)) is None:
        return None
    first, second, model = fitted
    shared = conflicts(first, second)
    places = [{(at.buffer, at.indices) for at, _ in nest.accesses()} for nest in (first, second)]
    met = [place for place in places[0] | places[1] if place[0] in shared]
    folds = {
        store.target.buffer for store in first.stores + second.stores if isinstance(store, Fold)
    }
    if len(met) > len(shared) or folds & shared or not places[0] & places[1]:
        return None
    stored = {store.target.buffer: store.value for store in first.stores}
    forward = ex.Rewriter(rule=lambda e: stored.get(e.buffer, e) if isinstance(e, ex.Load) else e)
    stores = first.stores + tuple(
        replace(store.rewritten(forward), target=store.target) for store in second.stores
    )
    return replace(model, stores=stores, origins=first.origins + second.origins)
