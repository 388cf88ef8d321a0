"""The benchmarks' results as JSON, a table and a chart.

`python -m benchmarks.report RESULTS.json...` puts the results of one run or more into the manual.
"""

import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def _number(value):
    return (
        f"{value:,.0f}" if value >= 99.5 else f"{value:#.2g}".rstrip(".") if value >= 0.001 else "0"
    )


def _best_rival(row):
    present = {name: rival for name, rival in row["rivals"].items() if rival}
    return min(present.items(), key=lambda item: item[1]["ms"], default=(None, None))


def share_of_limit(row, machine):
    """The time that the bytes, or else the products, must take, over the time taken."""
    ((dtype, operations),) = row["products"].items()
    moving = row["bytes"] / machine["bytes_per_second"]
    least = max(moving, operations / machine["operations_per_second"][dtype])
    return least * 1e3 / row["ours"].get("queued_ms", row["ours"]["ms"])


def _markdown(header, lines):
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines]
    )


def _versions(machine):
    return ", ".join(f"{name} {version}" for name, version in machine["versions"].items())


def host_table(results):
    def cells(contender):
        return _number(1e3 * contender["ms"]), f"{contender['launches']:,}"

    lines = []
    for row in results["rows"]:
        ours, (best, rival) = row["ours"], _best_rival(row)
        rest = {name: x for name, x in (row["rivals"] | row["besides"]).items() if name != best}
        others = "; ".join("{}: {} µs, {}".format(name, *cells(x)) for name, x in rest.items())
        race = [best, *cells(rival), f"**{ours['ms'] / rival['ms']:.2f}**"] if best else [""] * 4
        lines.append([row["name"], *cells(ours), *race, others])
    header = ["Call", "µs", "Launches", "Best rival", "µs", "Launches", "Ours over it", "Others"]
    return (
        f"Medians of {results['rounds']} rounds on {results['machine']['device']}, with "
        f"{_versions(results['machine'])}.\n\n{_markdown(header, lines)}"
    )


def _queued_cells(row):
    """Our time with the launches queued, and the time of the rival that is best so, over ours."""
    if not (ours := row["ours"].get("queued_ms")):
        return "", ""
    rivals = [rival["queued_ms"] for rival in row["rivals"].values() if rival]
    return _number(ours), f"**{_number(min(rivals) / ours)}×**" if rivals else ""


def table(results):
    machine, lines = results["machine"], []
    is_gpu = machine["kind"] == "gpu"
    if machine["kind"] == "host":
        return host_table(results)
    for row in results["rows"]:
        ours, (best, rival) = row["ours"], _best_rival(row)
        others = [
            f"{name} {_number(other['ms'] / ours['ms'])}×, {_number(other['mb'])} MB"
            if other
            else f"{name} absent"
            for name, other in (row["rivals"] | row["besides"]).items()
            if name != best
        ]
        share = share_of_limit(row, machine)
        cells = [
            row["name"],
            _number(ours["ms"]),
            _number(ours["mb"]),
            f"{share:.0%}" if share >= 0.005 else "",
        ]
        if best:
            cells += [
                best,
                _number(rival["ms"]),
                _number(rival["mb"]),
                f"**{_number(rival['ms'] / ours['ms'])}×**",
            ]
        queued = _queued_cells(row) if is_gpu else []
        lines.append([*cells, *[""] * (8 - len(cells)), *queued, "; ".join(others)])
    header = [
        "Op and workload",
        "ms",
        "MB",
        "Of limit",
        "Best rival",
        "ms",
        "MB",
        "Ratio",
        *["Queued ms", "Queued ratio"] * is_gpu,
        "Others",
    ]
    rates = ", ".join(
        f"{rate / 1e9:,.0f} GFLOP/s in {dtype.removeprefix('torch.')}"
        for dtype, rate in machine["operations_per_second"].items()
    )
    versions, rows = _versions(machine), _markdown(header, lines)
    return (
        f"Medians of {results['rounds']} calls on {machine['device']}, with {versions}.\n"
        f"Its limits: {machine['bytes_per_second'] / 1e9:,.0f} GB/s copying, "
        f"and products at {rates}.\n\n{rows}"
    )


def chart(results):
    ratios = {
        f"{row['name']} ({name})": rival["ms"] / row["ours"]["ms"]
        for row in results["rows"]
        for name, rival in [_best_rival(row)]
        if rival
    }
    figure = Figure(figsize=(11, 1.2 + 0.24 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colors)
    axes.bar_label(bars, [f"{_number(ratio)}×" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log", xlabel="the best rival's time over ours", title=results["machine"]["device"]
    )
    axes.set_xlim(min([1, *ratios.values()]) / 2, max([1, *ratios.values()]) * 2)
    axes.set_ylim(len(ratios), -1)
    axes.tick_params(axis="y", labelsize=8)
    return figure


def save(results, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def merged(runs):
    """The rows of several runs on one kind of machine. A later row replaces one of its name."""
    if len({str([run["machine"][key] for key in ("device", "versions")]) for run in runs}) > 1:
        sys.exit("these runs differ in their device or versions, so they cannot share a table")
    rows = {row["name"]: row for run in runs for row in run["rows"]}
    return runs[0] | {"rows": list(rows.values())}


def write(results, folder):
    save(results, folder / "results.json")
    (folder / "table.md").write_text(table(results) + "\n", encoding="utf-8")
    if results["machine"]["kind"] != "host":  # whose ratios are no speed-ups
        chart(results).savefig(folder / "chart.png")


if __name__ == "__main__":
    results = merged([json.loads(Path(name).read_text()) for name in sys.argv[1:]])
    kind, page = results["machine"]["kind"], DOCS / "benchmarks.md"
    save(results, DOCS / f"benchmarks-{kind}.json")
    section = table(results)
    if kind != "host":
        chart(results).savefig(DOCS / f"benchmarks-{kind}.png")
        section = f"![Each op's speed beside its best rival's](benchmarks-{kind}.png)\n\n{section}"
    between = rf"(?s)(?<=<!-- {kind} -->\n).*(?=\n<!-- /{kind} -->)"
    page.write_text(re.sub(between, lambda _: section, page.read_text("utf-8")), "utf-8")
