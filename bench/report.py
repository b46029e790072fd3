"""Prints the results of `python -m bench --json FILE` as a Markdown table, and draws them as a chart."""

import argparse
import json
from collections.abc import Iterable
from html import escape
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Results = dict[str, Any]
Row = dict[str, Any]

# The title and colour of each contender, in the order shown.
CONTENDERS = {
    "eager": ("eager", "#b8bec6"),
    "openvino": ("OpenVINO", "#9a7fb5"),
    "onnxruntime": ("ONNX Runtime", "#6aa889"),
    "compile": ("torch.compile", "#5b7fae"),
    "kilnrt": ("KilnRT", "#d9622b"),
}


def contenders(results: Results) -> list[str]:
    return [name for name in CONTENDERS if name in results["cases"][0]["us"]]


def baseline(results: Results) -> str:
    """The strongest peer that ran."""
    return contenders(results)[-2]


def speedup(row: Row, over: str, of: str = "kilnrt") -> float:
    return row["us"][over] / row["us"][of]


def caption(results: Results) -> str:
    return "{name}, torch {torch}, {dtype}".format_map(results["machine"])


def table(rows: list[dict[str, str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rule = ["---"] + ["---:"] * (len(rows[0]) - 1)
    return "\n".join([line(rows[0]), line(rule), *(line(row.values()) for row in rows)])


def cells(row: Row, results: Results) -> dict[str, str]:
    time = row["us"]["kilnrt"]
    shown = {"model": row["model"], "batch": str(row["batch"]), "KilnRT (µs)": f"{time:,.0f}"}
    shown |= {f"vs {CONTENDERS[name][0]}": f"{speedup(row, name):.2f}x" for name in contenders(results)[:-1]}
    shown["floor (µs)"] = f"{row['floor_us']:,.0f}"
    shown["share of floor"] = f"{row['floor_us'] / time:.0%}"
    shown["share of peak FLOP/s"] = f"{row['flops'] / time / results['machine']['flops_per_us']:.0%}"
    shown["export + build (s)"] = f"{row['export_s']:.1f} + {row['build_s']:.1f}"
    if "compile_s" in row:
        shown["torch.compile (s)"] = f"{row['compile_s']:.1f}"
    shown["error"] = f"{row['error']:.1e}" + ("" if row["correct"] else " WRONG")
    if "reduced_error" in row:
        shown["gain from precision"] = f"{speedup(row, 'kilnrt', 'reduced'):.2f}x"
        shown["its error"] = f"{row['reduced_error']:.1e}"
    for name, (title, _) in CONTENDERS.items():
        if (peer := f"reduced_{name}") in row["us"]:
            shown[f"vs {title}, both narrow"] = f"{speedup(row, peer, 'reduced'):.2f}x"
    return shown


def summary(results: Results) -> list[str]:
    """Geometric means over the real models; core_ops would flatter them."""
    rows = [row for row in results["cases"] if row["model"] != "core_ops"]
    peers = contenders(results)[1:-1] or ["eager"]
    lines = []
    groups: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: (row.get("large", False), row["batch"])):
        groups.setdefault("Large models" if row.get("large") else f"Batch {row['batch']}", []).append(row)
    for (title, group), peer in product(groups.items(), peers):
        gains = [speedup(row, peer) for row in group]
        mean, worst = geometric_mean(gains), min(gains)
        lines.append(f"- {title}: {mean:.2f}x the speed of {CONTENDERS[peer][0]}, worst {worst:.2f}x.")
    if rows and "compile" in peers:
        mean = geometric_mean(row["compile_s"] / (row["export_s"] + row["build_s"]) for row in rows)
        lines.append(f"- Export and build: {mean:.1f}x as quick as torch.compile.")
    return lines


def markdown(results: Results) -> str:
    machine = results["machine"]
    rates = f"{machine['bytes_per_us'] / 1e3:,.0f} GB/s and {machine['flops_per_us'] / 1e6:,.2f} TFLOP/s"
    heading = f"{caption(results)}. The floor is at the measured {rates}."
    rows = [cells(row, results) for row in results["cases"]]
    return "\n".join([heading, "", table(rows), "", *summary(results)]).rstrip()


def chart(results: Results) -> str:
    """Horizontal bars of speed relative to the baseline, as SVG."""
    names, peer = contenders(results), baseline(results)
    width, left, top, bar, gap = 760, 190, 76, 11, 12
    group = bar * len(names) + gap
    height = top + group * len(results["cases"]) + gap
    fastest = max(speedup(row, peer, name) for row in results["cases"] for name in names)
    unit = (width - left - 60) / fastest

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'

    def box(x: float, y: float, length: float, name: str) -> str:
        return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{bar - 1}" fill="{CONTENDERS[name][1]}"/>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="sans-serif" font-size="12" fill="#24292f">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(12, 22, f"Speed relative to {CONTENDERS[peer][0]} (longer is faster)", 'font-size="15"'),
        text(12, 40, caption(results), 'fill="#57606a"'),
        f'<path d="M{left + unit:.1f} {top - 6}V{height - gap}" stroke="#8c959f" stroke-dasharray="3"/>',
    ]
    for index, name in enumerate(names):
        x = left + 130 * index
        parts += [box(x, 52, bar, name), text(x + 16, 61, CONTENDERS[name][0])]
    for index, row in enumerate(results["cases"]):
        y = top + group * index
        label = f"{row['model']}, batch {row['batch']}"
        parts.append(text(left - 8, y + bar * len(names) / 2 + 4, label, 'text-anchor="end"'))
        parts += [box(left, y + bar * i, unit * speedup(row, peer, n), n) for i, n in enumerate(names)]
        gain = speedup(row, peer)
        parts.append(text(left + unit * max(gain, 1) + 5, y + bar * len(names) - 1, f"{gain:.2f}x"))
    return "\n".join([*parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--svg", type=Path, help="write the chart to this file")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    print(markdown(results))
    if options.svg:
        options.svg.write_text(chart(results))


if __name__ == "__main__":
    main()
