"""Only `compat/` names what is private to PyTorch, so a new release is checked in one place."""

import ast
import re
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parents[1] / "src" / "torchweft"
TREES = {file: ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
SOURCES = {file: tree for file, tree in TREES.items() if file.parent.name != "compat"}
PYTHONS = {"_getframe", "_replace", "_make", "_fields", "_name"}
PRINTED = "torch._sym_sqrt"  # How a plan's formulas spell it. They are text, and import nothing.


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*", name) and name not in PYTHONS


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)
        yield getattr(node, "name", None)


module = torch.nn.Linear(1, 1)
optimizer, scaler = torch.optim.SGD(module.parameters()), torch.amp.GradScaler("cpu")
examples = module, module.weight, module.weight.untyped_storage(), optimizer, scaler
PYTORCHS = {name for x in (*examples, torch.ops.aten.add.Tensor) for name in dir(x)}
OURS = {name for tree in TREES.values() for name in names_defined(tree)}


def private_names(tree):
    """Operators such as `aten._softmax` are PyTorch's vocabulary, and do not count."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names) | ast.ImportFrom(_, names):
                paths = (f"{getattr(node, 'module', '')}.{x.name}".lstrip(".") for x in names)
                yield from (x for x in paths if re.match(r"torch\b.*\.(_|experimental)", x))
            case ast.Attribute(owner, name) if is_private(name):
                is_ours = name in OURS and name not in PYTORCHS and ast.unparse(owner) != "torch"
                if not (is_ours or re.fullmatch(r"self|cls|super\(\)|.*aten", ast.unparse(owner))):
                    yield name
            case ast.Constant(str(text)) if text != PRINTED:
                if "torch._" in text or (is_private(text) and text in PYTORCHS):
                    yield text


def test_no_other_folder_names_what_is_private():
    found = {str(file): [*private_names(tree)] for file, tree in SOURCES.items()}
    assert len(found) > 100 and {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.optim.adam import _single_tensor_adam",
        "from torch.fx.experimental.symbolic_shapes import ShapeEnv",
        "torch._C",
        "x._version",
        "module._modules",
        "node._sequence_nr()",
        "getattr(x, '_backward_hooks')",
    ],
)
def test_each_way_to_name_it_is_noticed(source):
    assert [*private_names(ast.parse(source))]
