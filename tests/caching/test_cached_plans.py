"""A graph that was compiled before is not compiled again, unless anything that matters differs."""

import errno
import json
import math
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import sympy
import torch
from against_eager import assert_same, gradients, leaf
from torch.utils._sympy.functions import FloorDiv, Max

import torchweft
from torchweft.caching.encoding import Decoder, Encoder, NoStableName
from torchweft.caching.plans import compile_or_recall
from torchweft.caching.store import key_of
from torchweft.core.errors import ToolchainError
from torchweft.core.graph import TensorType, show_graph
from torchweft.core.options import Options
from torchweft.core.records import GraphRecord, Remark
from torchweft.core.registry import registry
from torchweft.lowering.sizes import Sizes
from torchweft.pipeline import Activations
from torchweft.runtime.toolchain import find_compiler
from torchweft.targets.registry import Targets

aten = torch.ops.aten
ROWS = sympy.Symbol("s0", integer=True, positive=True)


def graph_of(op=aten.mul.Tensor, factor=2.0, strides=(3, 1), dtype=torch.float32, line="a.py:1"):
    graph, kind = torch.fx.Graph(), TensorType((ROWS, 3), strides, dtype, torch.device("cpu"))
    x = graph.placeholder("x")
    y = graph.create_node("call_function", op, (x, factor), name="y")
    x.meta, y.meta = {"type": kind}, {"type": kind, "line": line}
    graph.output([y])
    return graph


def compile(graph=None, options=None, facts=(2, None, 8), activations=None, sizes=None):
    options, sizes, record = (
        options or Options(),
        sizes or Sizes.knowing({ROWS: facts}),
        GraphRecord(),
    )
    arguments = Targets.local(options), options, sizes, record, activations or Activations()
    return compile_or_recall(graph or graph_of(), *arguments), record


class Miss(Exception):
    pass


@pytest.fixture
def compiled_once(monkeypatch):
    """After it, a call that would run the passes raises `Miss`."""

    def miss(*args, **kwargs):
        raise Miss

    made = compile()
    monkeypatch.setattr("torchweft.pipeline.compile", miss)
    return made


def test_a_hit_has_the_lines_and_the_kernel_names_of_this_process(compiled_once):
    (cold, first), (warm, second) = compiled_once, compile(graph_of(line="b.py:7"))
    (before,), (after,) = cold.plan.summary.kernels, warm.plan.summary.kernels
    assert (before.name, before.lines) == (f"weft_{first.number}_0_mul", ("a.py:1",))
    assert after == replace(before, name=f"weft_{second.number}_0_mul", lines=("b.py:7",))
    assert warm.plan.steps[1].kernels[0].label == after.name and warm.strides == cold.strides


@pytest.mark.parametrize(
    "arguments",
    [
        {"graph": graph_of(op=aten.add.Tensor)},
        {"graph": graph_of(factor=2)},
        {"graph": graph_of(factor=math.nextafter(2, 3))},
        {"graph": graph_of(strides=(1, ROWS))},
        {"graph": graph_of(dtype=torch.float64)},
        {"options": Options(memory_budget=0.5)},
        {"options": Options(search_space=1)},
        {"facts": (1, None, 8)},
        {"facts": (2, 99, 8)},
        {"facts": (2, None, 9)},
        {"facts": (2, None, None)},
        {"activations": Activations(saved=1)},
        {"activations": Activations(strides={0: (1, 3)})},
    ],
)
def test_each_argument_is_in_the_key(compiled_once, arguments):
    compile()
    with pytest.raises(Miss):
        compile(**arguments)


def test_a_hit_adds_the_guards_that_lowering_did():
    graph = graph_of(op=torchweft.core.graph.strided_view)
    x, y, _ = graph.nodes
    y.args, y.meta["type"] = (x, (12,), (1,), 0), replace(x.meta["type"], shape=(12,), strides=(1,))
    for is_cold in (True, False):
        record = compile(graph, sizes=(sizes := Sizes.knowing({ROWS: (2, None, 8)})))[1]
        assert ("lower" in record.seconds) == is_cold
        assert [guard.expr.subs(ROWS, 3) for guard in sizes._env.guards] == [False]


def other_processor(patch):
    detect = torchweft.runtime.processor._detect
    patch.setattr("torchweft.runtime.processor._detect", lambda: replace(detect(), identity="new"))


CHANGES = {
    "Weft": lambda patch: patch.setattr("torchweft.caching.store._WEFT", "other"),
    "PyTorch": lambda patch: patch.setattr(torch, "__version__", "9.0.0"),
    "PyTorch's build": lambda patch: patch.setattr(torch.version, "git_version", "0"),
    "processor": other_processor,
    "caches": lambda patch: patch.setenv("TORCHWEFT_L1_KB", "17"),
    "threads": lambda patch: patch.setattr(torch, "get_num_threads", lambda: 77),
    "compiler": lambda patch: patch.setenv("CC", " ".join([*find_compiler(), "-g"])),
    "target": lambda patch: patch.setenv("TORCHWEFT_TRITON_DEVICE", "cpu"),
    "type": lambda patch: patch.setattr(torch, "get_default_dtype", lambda: torch.float64),
    "order": lambda patch: patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: 1),
    "switch": lambda patch: patch.setenv("TORCHWEFT_CACHE_PROGRAMS", "0"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_part_of_the_process_is_in_the_key(compiled_once, monkeypatch, change):
    compile()
    CHANGES[change](monkeypatch)
    with pytest.raises(Miss):
        compile()


def test_the_switch_takes_only_zero_or_one(monkeypatch):
    monkeypatch.setenv("TORCHWEFT_CACHE_PROGRAMS", "off")
    with pytest.raises(ToolchainError, match="must be 0 or 1"):
        compile()


@pytest.fixture
def key(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHWEFT_CACHE_DIR", str(tmp_path))
    return key_of(lambda: "a value", Sizes.knowing({}))


def test_a_damaged_entry_is_a_miss_and_is_written_again(key, tmp_path):
    key.write([1])
    (file,) = tmp_path.glob("kernels/*/*")
    file.write_bytes(file.read_bytes()[:-1])
    assert key.read() is None
    key.write([1])
    assert key.read() == [1]


def test_a_full_disk_or_an_unusable_folder_is_a_miss(key, tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", full)
    key.write([1])
    assert key.read() is None and not [*tmp_path.glob("kernels/*")]
    shutil.rmtree(tmp_path / "kernels")
    (tmp_path / "kernels").touch()
    key.write([1])
    assert key.read() is None


def test_programs_count_towards_the_size_limit(key, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHWEFT_CACHE_MB", "0")
    key.write([1])
    os.utime(*tmp_path.glob("kernels/*"), (0, 0))
    (other := key_of(lambda: "another", Sizes.knowing({}))).write([2])
    assert (key.read(), other.read()) == (None, [2])


def test_a_key_keeps_a_few_values_for_those_whom_the_others_do_not_fit(key):
    for n in range(20):
        assert key.read(lambda value: False) is None
        key.write([n])
    again = key_of(lambda: "a value", Sizes.knowing({}))
    assert (again.read([7].__eq__), again.read([8].__eq__)) == ([7], None)


def round_trip(value):
    encoder = Encoder()
    encoded = encoder(value)
    table, encoded = json.loads(json.dumps([encoder.table, encoded]))
    return Decoder(table, [*encoder.lines])(encoded)


def test_values_come_back_as_they_were():
    size = Sizes.knowing({ROWS: (2, None, 8)}).size(3 * ROWS + FloorDiv(ROWS, 2))
    values = [
        *(None, True, 1, 1.0, -0.0, math.inf, 1 << 70, 1j, "list", b"\0", slice(1, None), object),
        *((1, [2]), {(1,): {2}}, frozenset("a"), torch.bfloat16, torch.device("cuda:1")),
        *(Max(1, ROWS - 3) * sympy.Float(0.1) / 3, sympy.Ne(ROWS % 2, 0), size, Options()),
    ]
    assert [(type(x), repr(x)) for x in round_trip(values)] == [(type(x), repr(x)) for x in values]
    assert round_trip(values) == values
    assert show_graph(round_trip(graph_of())) == show_graph(graph_of())


def test_a_remark_moves_with_its_line():
    encoder = Encoder()
    encoded = encoder(Remark("a.py:1", "why"))
    assert Decoder(encoder.table, ["b.py:2"])(encoded) == Remark("b.py:2", "why")


@pytest.mark.parametrize(
    "value", [graph_of, lambda: 0, partial(os.remove, "a"), Miss, Path(), sympy.Dummy()]
)
def test_code_and_objects_from_elsewhere_have_no_encoding(value):
    with pytest.raises(NoStableName):
        Encoder()(value)


@torch.library.custom_op("cached::shifted", mutates_args=())
def shifted(x: torch.Tensor) -> torch.Tensor:
    return x + 1


shifted.register_fake(torch.empty_like)
shifted.register_autograd(lambda ctx, gradient: gradient)


def passes_ran():
    return ["lower" in graph.seconds for graph in registry().compilations[-1].graphs]


def test_a_warm_start_has_the_same_bits_and_every_report():
    def function(x):
        return shifted(x.sin()).cumsum(1).exp()

    def start():
        torch.compiler.reset()
        compiled = torchweft.compile(function, dynamic=True)
        results = [y := compiled(x), gradients(y, x)]
        return compiled, results, passes_ran()

    x = leaf(3, 8)
    (cold, expected, ran_cold), (warm, found, ran_warm) = start(), start()
    assert (ran_cold, ran_warm) == ([True, True], [False, False])
    assert_same(found, expected, rtol=0, atol=0)
    for traces in (torchweft.last_traces, torchweft.last_backward_traces):
        assert [*map(str, traces(warm))] == [*map(str, traces(cold))]
    assert torchweft.check(warm, x).ok
    assert_same(warm(narrow := leaf(3, 4)), function(narrow))


def test_a_changed_lowering_is_a_miss(monkeypatch):
    for amount in (1, 2, 1):
        monkeypatch.setitem(
            registry().lowerings, shifted._opoverload, partial(torch.add, other=amount)
        )
        torch.compiler.reset()
        assert torchweft.compile(lambda x: shifted(x))(torch.zeros(2)).tolist() == [amount] * 2
    assert passes_ran() == [False]
