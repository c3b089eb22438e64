"""A bar chart of ratios, as SVG."""

import math
import statistics
from collections.abc import Mapping, Sequence
from html import escape

WIDTH, LABELS, MARGIN, ROW, TOP = 860, 370, 60, 26, 44
TICKS = (0.5, 1, 2, 5, 10, 20, 50, 100, 200)


def draw(title: str, rounds: Mapping[str, Sequence[float]]) -> str:
    """Each bar runs from 1 to the median, on a logarithmic scale. A line shows the range."""
    every = [ratio for ratios in rounds.values() for ratio in ratios]
    low, high = min(0.5, *every), max(2, *every)
    bottom = TOP + ROW * len(rounds)

    def x(ratio: float) -> int:
        share = math.log(ratio / low) / math.log(high / low)
        return round(LABELS + share * (WIDTH - LABELS - MARGIN))

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="24" font-size="15" font-weight="bold">{escape(title)}</text>',
    ]
    for tick in (tick for tick in TICKS if low <= tick <= high):
        colour = "#444" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x(tick)} {TOP}V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 18}" text-anchor="middle">{tick}</text>')
    for row, (label, ratios) in enumerate(rounds.items()):
        y, median = TOP + ROW * row + ROW // 2, statistics.median(ratios)
        colour = "#5b9bd5" if median >= 1 else "#e39a55"
        parts += [
            f'<text x="{LABELS - 10}" y="{y + 4}" text-anchor="end">{escape(label)}</text>',
            f'<path d="M{x(1)} {y}H{x(median)}" stroke="{colour}" stroke-width="16"/>',
            f'<path d="M{x(min(ratios))} {y}H{x(max(ratios))}" stroke="black"/>',
            f'<text x="{x(max(1, *ratios)) + 6}" y="{y + 4}">{median:#.3g}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
