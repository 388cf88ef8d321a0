"""The benchmarks' results as JSON, a table and a chart.

`python -m benchmarks.report RESULTS.json...` puts the results of one run or more into the manual.
"""

import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
WAITS = "† This call waits for the GPU or fills its queue, so some of the host's time counts."


def _number(value):
    return (
        f"{value:,.0f}" if value >= 99.5 else f"{value:#.2g}".rstrip(".") if value >= 0.001 else "0"
    )


def _time(contender):
    """The time that is compared, which on a GPU is the queued one."""
    return contender.get("queued_ms", contender["ms"])


def _marked(contender):
    return " †" if contender.get("waits") else ""


def _time_cell(contender):
    return _number(_time(contender)) + _marked(contender)


def _title(row):
    return f"{row['name']} ({row['note']})" if row.get("note") else row["name"]


def _valid_rivals(row):
    remarks = row.get("remarks", {})
    return {name: rival for name, rival in row["rivals"].items() if rival and name not in remarks}


def _best_rival(row):
    return min(_valid_rivals(row).items(), key=lambda item: _time(item[1]), default=(None, None))


def _ratio(row, other):
    return f"{_number(_time(other) / _time(row['ours']))}×"


def _others(row, describe):
    """What there is to say of each contender but ours and the best rival."""
    best, _ = _best_rival(row)
    remarks = row.get("remarks", {})
    parts = []
    for name, other in (row["rivals"] | row["besides"]).items():
        if name == best:
            continue
        if not other:
            parts.append(f"{name} {remarks.get(name, 'absent')}")
        elif name in remarks:
            parts.append(f"{describe(name, other)}, {remarks[name]}")
        else:
            parts.append(describe(name, other))
    return parts


def line(row):
    """A row in short, for a terminal."""
    parts = [f"{_title(row)}: {_number(_time(row['ours']))} ms{_marked(row['ours'])}"]

    def describe(name, other):
        return f"{name} {_ratio(row, other)}{_marked(other)}"

    best, rival = _best_rival(row)
    if best:
        parts.append(describe(best, rival))
    return "; ".join(parts + _others(row, describe))


def share_of_limit(row, machine):
    """The time that the bytes, or else the products, must take, over the time taken."""
    ((dtype, operations),) = row["products"].items()
    moving = row["bytes"] / machine["bytes_per_second"]
    least = max(moving, operations / machine["operations_per_second"][dtype])
    return least * 1e3 / _time(row["ours"])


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
        others = "; ".join(_others(row, lambda name, x: "{}: {} µs, {}".format(name, *cells(x))))
        race = [best, *cells(rival), f"**{ours['ms'] / rival['ms']:.2f}**"] if best else [""] * 4
        lines.append([_title(row), *cells(ours), *race, others])
    header = ["Call", "µs", "Launches", "Best rival", "µs", "Launches", "Ours over it", "Others"]
    return (
        f"Medians of {results['rounds']} rounds on {results['machine']['device']}, with "
        f"{_versions(results['machine'])}.\n\n{_markdown(header, lines)}"
    )


def _from_idle(row):
    """Our time from an idle GPU, and the time of the rival that is best so, over ours."""
    ours = row["ours"]["ms"]
    rivals = [rival["ms"] for rival in _valid_rivals(row).values()]
    ratio = f", {_number(min(rivals) / ours)}×" if rivals else ""
    return f"{_number(ours)} ms{ratio}"


def _cells(row, machine):
    def describe(name, other):
        return f"{name} {_ratio(row, other)}{_marked(other)}, {_number(other['mb'])} MB"

    ours = row["ours"]
    share = share_of_limit(row, machine)
    cells = [_title(row), _time_cell(ours), _number(ours["mb"])]
    cells.append(f"{share:.0%}" if share >= 0.005 else "")
    best, rival = _best_rival(row)
    if best:
        cells += [best, _time_cell(rival), _number(rival["mb"]), f"**{_ratio(row, rival)}**"]
    else:
        cells += [""] * 4
    if "queued_ms" in ours:
        cells.append(_from_idle(row))
    return [*cells, "; ".join(_others(row, describe))]


def table(results):
    machine = results["machine"]
    if machine["kind"] == "host":
        return host_table(results)
    is_queued = "queued_ms" in results["rows"][0]["ours"]
    unit = "Queued ms" if is_queued else "ms"
    header = ["Op and workload", unit, "MB", "Of limit", "Best rival", unit, "MB", "Ratio"]
    if is_queued:
        header.append("From idle")
    rows = _markdown([*header, "Others"], [_cells(row, machine) for row in results["rows"]])
    if "†" in rows:
        rows += f"\n\n{WAITS}"
    rates = ", ".join(
        f"{rate / 1e9:,.0f} GFLOP/s in {dtype.removeprefix('torch.')}"
        for dtype, rate in machine["operations_per_second"].items()
    )
    return (
        f"Medians of {results['rounds']} calls on {machine['device']}, with {_versions(machine)}.\n"
        f"Its limits: {machine['bytes_per_second'] / 1e9:,.0f} GB/s copying, "
        f"and products at {rates}.\n\n{rows}"
    )


def chart(results):
    ratios = {
        f"{_title(row)} ({name})": _time(rival) / _time(row["ours"])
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
