"""Ratios as dots on a logarithmic axis, with a line of them for each area."""

import math

_WIDTH, _ONE, _DECADE, _ROW = 880, 460, 120, 44
_TICKS = (0.001, 0.01, 0.1, 1, 10, 100, 1000)


def write_chart(path, ratios, goal):
    """`ratios` has a list for each area. Those under `goal` get another colour."""
    height = _ROW * len(ratios) + 40
    font = 'font-family="sans-serif" font-size="13"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" {font}>']
    parts.append('<rect width="100%" height="100%" fill="white"/>')
    for tick in (*_TICKS, goal):
        parts.append(f'<path d="M{_x(tick)} 24V{height - 10}" stroke="{"#555" if tick == 1 else "#ccc"}"/>')
        parts.append(f'<text x="{_x(tick)}" y="18" text-anchor="middle">{tick:,}×</text>')
    for index, (area, values) in enumerate(ratios.items()):
        middle = 52 + _ROW * index
        parts.append(f'<text x="10" y="{middle + 4}">{area}</text>')
        for rank, ratio in enumerate(sorted(values)):
            y = middle + 8 * (rank % 3 - 1)  # Neighbours would hide each other.
            colour = "#3b82c4" if ratio >= goal else "#d9822b"
            parts.append(f'<circle cx="{_x(ratio)}" cy="{y}" r="4" fill="{colour}" fill-opacity="0.8"/>')
    path.write_text("\n".join([*parts, "</svg>\n"]))


def _x(ratio):
    return round(_ONE + _DECADE * math.log10(ratio))
