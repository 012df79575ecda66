"""The layers import one way, and the docs are true."""

import ast
import functools
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "torchweft"
LAYERS = """
    compat core descriptors ir lowering graph schedule runtime targets pipeline
    caching saving frontend report _api _script __init__ __main__
"""


@functools.cache
def imports_of(file):
    nodes = [*ast.walk(ast.parse(file.read_text()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return modules + [x.name for node in nodes if isinstance(node, ast.Import) for x in node.names]


def test_a_layer_imports_only_from_those_below_it():
    rank = LAYERS.split().index
    upward = [
        (str(file), module)
        for file in PACKAGE.rglob("*.py")
        for module in imports_of(file)
        if module.startswith("torchweft.")
        and rank(module.split(".")[1]) > rank(Path(file.relative_to(PACKAGE).parts[0]).stem)
    ]
    assert upward == []


def importers_of(*prefixes):
    """The folders and files, directly in the package or in `targets/`, that import any of these."""
    paths = (
        file.relative_to(PACKAGE).parts
        for file in PACKAGE.rglob("*.py")
        if any(module.startswith(prefixes) for module in imports_of(file))
    )
    return {"/".join(parts[: 2 if parts[0] == "targets" else 1]) for parts in paths}


def test_only_the_registry_knows_which_targets_there_are():
    """A saved step is C by its format, so `saving/` knows the CPU's tables."""
    assert importers_of("torchweft.targets.cuda") == {"targets/cuda", "targets/registry.py"}
    assert importers_of("torchweft.targets.cpu") == {"targets/cpu", "targets/registry.py", "saving"}


def test_running_a_plan_needs_no_pass():
    passes = (f"torchweft.{folder}" for folder in ("lowering", "graph", "schedule", "ir.loops"))
    assert importers_of(*passes).isdisjoint({"runtime", "saving"})


def test_the_ir_imports_no_torch_and_nothing_imports_inductor():
    in_ir = {
        module.split(".")[0] for file in PACKAGE.glob("ir/*.py") for module in imports_of(file)
    }
    assert "torchweft" in in_ir and "torch" not in in_ir
    assert not [f for f in PACKAGE.rglob("*.py") if any("_inductor" in m for m in imports_of(f))]


def test_the_operator_table_is_current():
    check = subprocess.run([sys.executable, ROOT / "tools" / "operator_table.py", "--check"])
    assert check.returncode == 0


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)]


RUN_EACH = """
import runpy, sys
for script in sys.argv[1:]:
    runpy.run_path(script, run_name="__main__")
"""


def test_the_code_in_the_docs_runs(tmp_path):
    """One process runs them all, as starting PyTorch takes longer than any page does."""
    scripts = [tmp_path / f"{page.stem}_page.py" for page in PAGES]
    for script, page in zip(scripts, PAGES, strict=True):
        script.write_text(examples(page))
    assert scripts and subprocess.run([sys.executable, "-c", RUN_EACH, *scripts]).returncode == 0
