"""Ratios as bars on a logarithmic axis."""

import html
import math

_LEFT, _DECADE, _ROW = 420, 120, 18


def write_chart(path, ratios):
    height = _ROW * len(ratios) + 50
    font = 'font-family="sans-serif" font-size="12"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" width="880" height="{height}" {font}>']
    parts.append('<rect width="100%" height="100%" fill="white"/>')
    for tick in (1, 2, 10, 100, 1000):
        parts.append(f'<path d="M{_x(tick)} 24V{height - 14}" stroke="#ccc"/>')
        parts.append(f'<text x="{_x(tick)}" y="18" text-anchor="middle">{tick:,}×</text>')
    for index, (label, ratio) in enumerate(ratios.items()):
        y, colour = 40 + _ROW * index, "#3b82c4" if ratio >= 2 else "#d9822b"
        parts.append(f'<text x="{_LEFT - 90}" y="{y + 4}" text-anchor="end">{html.escape(label)}</text>')
        parts.append(f'<path d="M{_LEFT} {y}H{_x(ratio)}" stroke="{colour}" stroke-width="12"/>')
        parts.append(f'<text x="{max(_x(ratio), _LEFT) + 5}" y="{y + 4}">{ratio:.{0 if ratio >= 10 else 1}f}</text>')
    path.write_text("\n".join([*parts, "</svg>\n"]))


def _x(ratio):
    return round(_LEFT + _DECADE * math.log10(ratio))
