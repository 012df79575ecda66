"""Draw docs/speed.svg from the results of `race.py --json`: python tools/chart.py RESULTS."""

import json
import sys
from html import escape
from pathlib import Path

SERIES = {"weft": ("torch.compile", "#8fb4d9"), "weft-step": ("compile_step", "#1f5fa0")}
LEFT, TOP, WIDTH, BAR, GROUP = 100, 56, 540, 13, 36


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR}" fill="{colour}"/>'


def chart(results):
    ratios = {
        name: [entry["contestants"][contestant]["vs_best_peer"] for contestant in SERIES]
        for name, entry in results.items()
    }
    scale, bottom = WIDTH / max(map(max, ratios.values())), TOP + GROUP * len(ratios)
    parts = [text(LEFT, 18, "Training speed, as a multiple of the faster of eager and Inductor")]
    for place, (label, colour) in enumerate(SERIES.values()):
        parts += [
            bar(LEFT + 150 * place, 29, BAR, colour),
            text(LEFT + 150 * place + 18, 40, label),
        ]
    for row, (name, pair) in enumerate(ratios.items()):
        top = TOP + GROUP * row
        parts.append(text(LEFT - 8, top + BAR + 4, name, "end"))
        for place, (ratio, (_, colour)) in enumerate(zip(pair, SERIES.values(), strict=True)):
            y, width = top + BAR * place, ratio * scale
            parts += [bar(LEFT, y, width, colour), text(LEFT + width + 5, y + 11, f"{ratio:.1f}")]
    parts.append(
        f'<path d="M{LEFT + scale:.1f} {TOP - 4}V{bottom}" stroke="#555" stroke-dasharray="3"/>'
    )
    parts.append(text(LEFT + scale, bottom + 14, "1", "middle"))
    size = f'width="{LEFT + WIDTH + 50}" height="{bottom + 24}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    page = Path(__file__).parents[1] / "docs" / "speed.svg"
    page.write_text(chart(json.loads(Path(sys.argv[1]).read_text())))
