"""The operators that programs are made of. Each function draws one statement for a draft."""

import torch

from programs.draft import INTEGERS, OTHER_FLOATS, Rounding, Statement, require, spell
from programs.rounding import distance, largest

SMOOTH = (
    "{}.sin()",
    "{}.cos()",
    "{}.tanh()",
    "{}.sigmoid()",
    "{}.erf()",
    "({} * 0.25).exp()",
    "({} * 0.125).expm1()",
    "({}.square() + 0.5).log()",
    "{}.square().log1p()",
    "({}.square() + 1).sqrt()",
    "({}.square() + 0.25).rsqrt()",
    "({}.square() + 1).reciprocal()",
    "({}.square() + 1) ** 0.7",
    "{} ** 3",
    "{} / 3",
    "F.gelu({})",
    "F.gelu({}, approximate='tanh')",
    "F.silu({})",
    "F.softplus({})",
)
# Continuous, but with a gradient that jumps at zero.
KINKED = ("{}.relu()", "{}.abs()", "F.leaky_relu({}, 0.125)", "{}.clamp(min=0)")
STEPPED = ("{}.floor()", "{}.ceil()", "{}.round()", "{}.trunc()", "{}.sign()", "{}.clamp(-1, 2)")


def is_exact(value):
    return value.exact


def is_float(value):
    return value.is_float


def has_dims(value):
    return value.rank > 0


def is_float_with_dims(value):
    return value.is_float and value.rank > 0


def approximate(text):
    return Statement(text, Rounding.APPROXIMATE)


def listed(items):
    return f"[{', '.join(map(str, items))}]"


def draw_dim(draft, value):
    return draft.random.randrange(-value.rank, value.rank)


def draw_size(draft):
    return str(draft.random.choice([1, 2, 3, 5, 8, 13, 17, 33, 70]))


def draw_flag(draft):
    return draft.random.random() < 0.5


def resized(value, dim, size):
    sizes = value.sizes
    sizes[dim] = size
    return sizes


def broadcast_operand(draft, value, dtype=None, suits=lambda value: True):
    sizes = value.sizes
    if draw_flag(draft):
        kept = sizes[draft.random.randint(0, value.rank) :]
        sizes = [size if draft.random.random() < 0.7 else "1" for size in kept]
    return draft.operand(sizes, dtype, suits)


def draw_indices(draft, sizes, bound):
    return f"({draft.operand(sizes, torch.int64)} % {bound})"


def optional_operand(draft, sizes, dtype):
    return draft.operand(sizes, dtype) if draft.random.random() < 0.65 else None


def smooth(draft):
    return approximate(draft.random.choice(SMOOTH).format(draft.pick()))


def kinked(draft):
    def is_safe(value):
        if value.exact or not value.tensor.requires_grad:
            return True
        return all(
            (wide.abs() > 16 * distance(tensor, wide) + 1e-4 * max(largest(wide), 1)).all()
            and tensor.element_size() >= 4
            for tensor, wide in value.pairs
        )

    return Statement(draft.random.choice(KINKED).format(draft.pick(is_safe)))


def stepped(draft):
    return Statement(draft.random.choice(STEPPED).format(draft.pick(is_exact)))


def with_scalar(draft):
    form = draft.random.choice(["{0} + {1}", "{1} - {0}", "{0} * {1}", "-{0}"])
    scalar = draft.random.choice([2, -3, 1, 0, 0.5, 1.25, 0.1])
    return Statement(form.format(draft.pick(), scalar), Rounding.CORRECT)


def arithmetic(draft):
    a = draft.pick()
    operands = draft.random.sample([a, broadcast_operand(draft, a)], 2)
    form = draft.random.choice(["{} + {}", "{} - {}", "{} * {}", "torch.add({}, {}, alpha=2)"])
    return Statement(form.format(*operands), Rounding.CORRECT)


def compound(draft):
    a = draft.pick(is_float)
    b = broadcast_operand(draft, a)
    forms = ["{0} / ({1}.square() + 1.5)", "{0}.addcmul({1}, {0}, value=0.3)", "{0}.lerp({1}, 0.3)"]
    return approximate(draft.random.choice(forms).format(a, b))


def outer(draft):
    a = draft.pick(lambda value: value.tensor.numel() < 5000)
    b = draft.pick(lambda value: value.rank == 1 and value.tensor.numel() < 200)
    return Statement(f"{a}.unsqueeze(-1) {draft.random.choice('+*')} {b}", Rounding.CORRECT)


def compare(draft):
    a = draft.pick(is_exact)
    b = broadcast_operand(draft, a, suits=is_exact) if draw_flag(draft) else 0.25
    return Statement(f"{a} {draft.random.choice(['<', '<=', '>', '>=', '==', '!='])} {b}")


def extremum(draft):
    a = draft.pick(is_exact)
    b = broadcast_operand(draft, a, suits=is_exact)
    return Statement(f"torch.{draft.random.choice(['maximum', 'minimum'])}({a}, {b})")


def integer(draft):
    a = draft.pick(lambda value: not value.is_float)
    b = broadcast_operand(draft, a, draft.random.choice([a.tensor.dtype, torch.int64]))
    forms = ["{0} & {1}", "{0} | {1}", "{0} ^ {1}", "~{0}", "{0} // 3", "{0} % -5", "{0} >> 1"]
    forms += ["{0} // ({1} | 1)", "{0} % ({1} | 1)", "{0}.div({1} | 1, rounding_mode='trunc')"]
    return Statement(draft.random.choice(forms).format(a, b))


def where(draft):
    a = draft.pick()
    mask = broadcast_operand(draft, a, torch.bool if draw_flag(draft) else None, is_exact)
    if draft.random.random() < 0.3:
        return Statement(f"{a}.masked_fill({mask} > 0, 2)")
    return Statement(f"torch.where({mask} > 0, {a}, {broadcast_operand(draft, a)})")


def cast(draft):
    dtype = draft.random.choice([torch.float32] * 3 + [*OTHER_FLOATS, *INTEGERS[1:], torch.bool])
    if dtype.is_floating_point:
        return Statement(f"{draft.pick()}.to({spell(dtype)})")
    a = draft.pick(is_exact)
    if a.is_float and dtype != torch.bool:
        # C leaves the cast of a float that is out of range undefined.
        limits = torch.iinfo(dtype)
        require(all(((t > limits.min) & (t < limits.max)).all() for t in a.wide_tensors))
    return Statement(f"{a}.to({dtype})")


def reshape(draft):
    a = draft.pick(has_dims)
    forms = [
        f"{a}.reshape(-1)",
        f"{a}.flatten({draw_dim(draft, a)})",
        f"{a}.reshape({listed(draft.random.sample(a.sizes, a.rank))})",
        f"{a}.unflatten({draw_dim(draft, a)}, ({draft.random.choice([2, 3, 5])}, -1))",
        f"{a}.unsqueeze({draft.random.randint(-a.rank - 1, a.rank)})",
        f"{a}.squeeze({draw_dim(draft, a)})",
        f"{a}.{draft.random.choice(['contiguous', 'clone', 'detach'])}()",
    ]
    return Statement(draft.random.choice(forms))


def permute(draft):
    a = draft.pick(lambda value: value.rank > 1)
    return Statement(f"{a}.permute({draft.random.sample(range(a.rank), a.rank)})")


def draw_part(draft, value):
    part = draft.random.choice(["1:", ":-1", "::2", "1::3", "2:5", "-3:", "0", "-1", "1"])
    return f"{value}[{':, ' * draft.random.randrange(value.rank)}{part}]"


def part(draft):
    return Statement(draw_part(draft, draft.pick(has_dims)))


def split(draft):
    a = draft.pick(has_dims)
    dim = draw_dim(draft, a)
    pieces = draft.random.choice(["chunk(2, {1})", "chunk(3, {1})", "split([1, {0} - 1], {1})"])
    return Statement(f"{a}.{pieces.format(a.sizes[dim], dim)}[{draft.random.choice([0, 1, -1])}]")


def expand(draft):
    a = draft.pick(lambda value: value.tensor.numel() < 20_000)
    dim = draft.random.randint(0, a.rank)
    sizes = [-1] * dim + [draw_size(draft)] + [-1] * (a.rank - dim)
    return Statement(f"{a}.unsqueeze({dim}).expand({listed(sizes)})")


def flip(draft):
    a = draft.pick(has_dims)
    return Statement(f"{a}.flip({draw_dims(draft, a)})")


def draw_dims(draft, value):
    count = 1 if draw_flag(draft) else draft.random.randint(1, value.rank)
    return sorted(draft.random.sample(range(value.rank), count))


def reduce(draft):
    a = draft.pick(has_dims)
    over = f"{draw_dims(draft, a)}, keepdim={draw_flag(draft)}"
    name = draft.random.choice(["sum", "sum", "mean", "var", "logsumexp", "amax", "amin"])
    if name in ("amax", "amin"):
        # Rounding decides which element wins, and so where the gradient goes.
        return Statement(f"{a if a.exact else f'{a}.detach()'}.{name}({over})")
    correction = f", correction={draft.random.choice([0, 1])}" if name == "var" else ""
    return approximate(f"{a}.{name}({over}{correction})")


def search(draft):
    a = draft.pick(lambda value: value.exact and value.rank > 0)
    name = draft.random.choice(["argmax", "argmax", "argmin", "any", "all"])
    over = f"{draw_dim(draft, a)}, keepdim={draw_flag(draft)}"
    return Statement(f"{a}.{name}({over if draft.random.random() < 0.8 else ''})")


def along_rows(draft):
    a = draft.pick(has_dims)
    name = draft.random.choice(["cumsum", "softmax", "log_softmax"])
    return approximate(f"{a}.{name}({draw_dim(draft, a)})")


def row_norm(draft):
    a = draft.pick(is_float_with_dims)
    sizes = a.sizes[-draft.random.choice([1, 1, 2]) :]
    name, count = draft.random.choice([("layer_norm", 2), ("rms_norm", 1)])
    affine = ", ".join(str(optional_operand(draft, sizes, a.tensor.dtype)) for _ in range(count))
    return approximate(f"F.{name}({a}, {listed(sizes)}, {affine}, eps=1e-3)")


def channel_norm(draft):
    a = draft.pick(lambda value: value.is_float and value.rank > 1)
    weight, bias = (optional_operand(draft, a.sizes[1:2], a.tensor.dtype) for _ in range(2))
    if draw_flag(draft):
        # Eager's backward ignores the weight's stride, and reads whatever lies beside it.
        weight = None if weight is None else f"{weight}.contiguous()"
        return approximate(f"F.batch_norm({a}, None, None, {weight}, {bias}, True, eps=1e-3)")
    groups = draft.random.choice([1, 2, 3, 5, a.sizes[1]])
    return approximate(f"F.group_norm({a}, {groups}, {weight}, {bias}, eps=1e-3)")


def join(draft):
    a = draft.pick(has_dims)
    dim = draw_dim(draft, a)
    name = draft.random.choice(["cat", "cat", "stack"])
    parts = [a]
    for _ in range(draft.random.randint(1, 2)):
        differs = name == "cat" and draw_flag(draft)
        parts.append(draft.operand(resized(a, dim, draw_size(draft)) if differs else a.sizes))
    draft.random.shuffle(parts)
    return Statement(f"torch.{name}({listed(parts)}, {dim})")


def pad(draft):
    a = draft.pick(has_dims)
    widths = draft.random.choices([0, 1, 2, 5, -1], k=2 * draft.random.randint(1, min(a.rank, 2)))
    return Statement(f"F.pad({a}, {widths}, value={draft.random.choice([0, 1])})")


def gather(draft):
    a = draft.pick(has_dims)
    dim = draft.random.randrange(a.rank)
    bound, count = a.sizes[dim], draw_size(draft)
    match draft.random.choice(["gather", "index_select", "index", "index pair"]):
        case "gather":
            indices = draw_indices(draft, resized(a, dim, count), bound)
            return Statement(f"{a}.gather({dim}, {indices})")
        case "index_select":
            return Statement(f"{a}.index_select({dim}, {draw_indices(draft, [count], bound)})")
        case "index":
            indices = draw_indices(draft, [count, "2"][: draft.random.randint(1, 2)], bound)
            return Statement(f"{a}[{':, ' * dim}{indices} - 1]")
        case _:
            first, last = (draw_indices(draft, [count], a.sizes[end]) for end in (0, -1))
            return Statement(f"{a}[{first}, ..., {last}]")


def draw_scatter(draft, a, suits=lambda value: True):
    """A method of `a` that has an in-place twin, and its arguments."""
    name = draft.random.choice(["index_add", "scatter_add", "index_put", "distinct index_put"])
    dim = 0 if "index_put" in name else draw_dim(draft, a)
    bound = a.sizes[dim]
    if name == "distinct index_put":
        # Without accumulation, the winner among repeated indices is unspecified.
        source = draft.operand(resized(a, 0, f"(({bound} + 1) // 2)"), a.tensor.dtype, suits)
        return "index_put", f"[torch.arange(0, {bound}, 2).flip(0)], {source}"
    sizes = resized(a, dim, bound if draw_flag(draft) else draw_size(draft))
    indices = draft.operand(sizes if name == "scatter_add" else [sizes[dim]], torch.int64, suits)
    source = draft.operand(sizes, a.tensor.dtype, suits)
    if name == "index_put":
        return name, f"[{indices} % {bound}], {source}, accumulate=True"
    return name, f"{dim}, {indices} % {bound}, {source}"


def scatter(draft):
    a = draft.pick(has_dims)
    method, arguments = draw_scatter(draft, a)
    return approximate(f"{a}.{method}({arguments})")


def embedding(draft):
    table = draft.pick(lambda value: value.is_float and value.rank == 2)
    sizes = [draw_size(draft), "3"][: draft.random.randint(1, 2)]
    require(table.tensor.size(1) < 5000)
    tokens = draw_indices(draft, sizes, table.sizes[0])
    return Statement(f"F.embedding({tokens}, {table}, {draft.random.choice([None, None, 0])})")


def cross_entropy(draft):
    logits = draft.pick(lambda value: value.is_float and value.rank in (2, 3))
    batch, classes, *rest = logits.sizes
    labels = draw_indices(draft, [batch, *rest], classes)
    option = draft.random.choice(["", "", ", ignore_index=1", ", label_smoothing=0.1"])
    reduction = draft.random.choice(["mean", "mean", "sum", "none"])
    return approximate(f"F.cross_entropy({logits}, {labels}, reduction='{reduction}'{option})")


def matmul(draft):
    a = draft.pick(lambda value: value.is_float and value.rank in (2, 3))
    dtype, (*batch, rows, depth) = a.tensor.dtype, a.sizes
    columns = draft.random.choice([draw_size(draft), draw_size(draft), rows, depth])
    require(max(m * n for m, n in draft.shapes([rows, columns])) < 500_000)
    if draft.random.random() < 0.35:
        weight = draft.operand([columns, depth], dtype)
        return approximate(f"F.linear({a}, {weight}, {optional_operand(draft, [columns], dtype)})")
    b = draft.operand([*batch, depth, columns], dtype)
    if batch or draw_flag(draft):
        return approximate(f"torch.{'bmm' if batch else 'mm'}({a}, {b})")
    bias = draft.operand(draft.random.choice([[columns], [rows, columns], [rows, "1"]]), dtype)
    scales = draft.random.choice(["", "", ", beta=0.5, alpha=2"])
    return approximate(f"torch.addmm({bias}, {a}, {b}{scales})")


def mutate(draft):
    def overlaps_itself(value):
        return any(
            stride == 0 and size > 1
            for tensor in value.tensors
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )

    def is_apart(value):
        return not value.aliases(target)

    # Eager leaves a write undefined where it overlaps itself or what it reads.
    wants_input = draft.random.random() < 0.3
    target = draft.pick(lambda value: value.name.startswith("x") or not wants_input)
    require(not any(overlaps_itself(value) for value in draft.values if value.aliases(target)))
    rounding = Rounding.CORRECT
    match draft.random.choice(["whole", "whole", "part", "part", "smooth", "scatter"]):
        case "whole":
            method = draft.random.choice(["add_", "sub_", "mul_", "copy_"])
            text = f"{target}.{method}({broadcast_operand(draft, target, suits=is_apart)})"
        case "part":
            require(target.rank)
            view = draw_part(draft, target)
            change = draft.random.choice([".mul_(2)", ".add_(1)", ".zero_()", ".neg_()", " = 3"])
            text = view + change
        case "smooth":
            text = f"{target}.{draft.random.choice(['tanh_', 'sigmoid_', 'sin_'])}()"
            rounding = Rounding.APPROXIMATE
        case _:
            require(target.rank)
            method, arguments = draw_scatter(draft, target, is_apart)
            text, rounding = f"{target}.{method}_({arguments})", Rounding.APPROXIMATE
    return Statement(text, rounding, has_result=False, writes=target)


def effect(draft):
    a, label = draft.pick(), f"line {len(draft.lines)}"
    if a.is_float and draft.random.random() < 0.3:
        return Statement(f"watch({a}, '{label}')")
    return Statement(f"record({a}.detach(), '{label}')", has_result=False)


WEIGHTS = {
    smooth: 10,
    kinked: 3,
    stepped: 1,
    with_scalar: 4,
    arithmetic: 12,
    compound: 3,
    outer: 2,
    compare: 2,
    extremum: 1,
    integer: 4,
    where: 3,
    cast: 4,
    reshape: 6,
    permute: 5,
    part: 4,
    split: 2,
    expand: 2,
    flip: 1,
    reduce: 9,
    search: 2,
    along_rows: 5,
    row_norm: 3,
    channel_norm: 4,
    join: 3,
    pad: 2,
    gather: 4,
    scatter: 3,
    embedding: 3,
    cross_entropy: 3,
    matmul: 9,
}
