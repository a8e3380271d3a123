"""Draws docs/speed.svg from the first table of docs/performance.md: `python -m scripts.draw_speed`."""

from itertools import dropwhile, takewhile
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
CHART = DOCS / "speed.svg"
LEFT, TOP, ROW, BAR, UNIT = 120, 52, 34, 13, 170
COLOURS = {"1": "#1f6fb2", "2": "#8fc1e8"}


def ratios() -> dict[str, dict[str, float]]:
    """By model, and then by thread count."""
    lines = dropwhile(lambda line: not line.startswith("|"), (DOCS / "performance.md").read_text("utf-8").splitlines())
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in takewhile(bool, lines))
    result: dict[str, dict[str, float]] = {}
    for row in rows:
        result.setdefault(row[0], {})[row[header.index("Threads")]] = float(row[header.index("Ratio")])
    return result


def chart() -> str:
    models = ratios()
    width = LEFT + round(UNIT * max(max(each.values()) for each in models.values())) + 50
    bottom = TOP + ROW * len(models)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 24}"',
        '  font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="8" y="18" font-size="14">Speed over the faster of ONNX Runtime and OpenVINO, in float32</text>',
    ]
    for place, (threads, colour) in enumerate(COLOURS.items()):
        parts.append(f'<rect x="{LEFT + 100 * place}" y="28" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{LEFT + 100 * place + 16}" y="38">{threads} thread{"s" * place}</text>')
    for number, (name, by_threads) in enumerate(models.items()):
        top = TOP + ROW * number
        parts.append(f'<text x="{LEFT - 8}" y="{top + BAR + 4}" text-anchor="end">{name}</text>')
        for place, (threads, ratio) in enumerate(by_threads.items()):
            y, length = top + BAR * place, round(UNIT * ratio)
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR - 1}" fill="{COLOURS[threads]}"/>')
            parts.append(f'<text x="{LEFT + length + 4}" y="{y + BAR - 3}" font-size="11">{ratio:.2f}×</text>')
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 4}V{bottom}" stroke="black" stroke-dasharray="3 3"/>')
    parts.append(f'<text x="{LEFT + UNIT}" y="{bottom + 14}" text-anchor="middle">the faster peer</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart(), "utf-8")
