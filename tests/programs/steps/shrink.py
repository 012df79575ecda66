"""Makes a failing step smaller."""

import ast


def shrink(source, fails):
    """Leaves out each statement of the step without which `fails(source)` still holds."""
    for first, last in sorted(_spans(source), key=lambda span: (span[0] - span[1], -span[0])):
        lines = source.split("\n")
        # Blank lines keep the places of the other statements.
        smaller = "\n".join([*lines[: first - 1], *[""] * (last - first + 1), *lines[last:]])
        if smaller != source and _parses(smaller) and fails(smaller):
            source = smaller
    head, start, body = source.partition("def step(")
    return head + start + "".join(line for line in body.splitlines(True) if line.strip())


def _spans(source):
    step = ast.parse(source).body[-1]
    inner = (node for statement in step.body for node in ast.walk(statement))
    return {(node.lineno, node.end_lineno) for node in inner if isinstance(node, ast.stmt)}


def _parses(source):
    try:
        ast.parse(source)
    except SyntaxError:
        return False
    return True
