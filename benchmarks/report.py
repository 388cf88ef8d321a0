"""Writes the benchmarks' results as JSON, tables and a chart."""

import argparse
import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.summary import Result, by_family, family_of, median, shown

DOCS = Path(__file__).parents[1] / "docs"
# Rows of a GPU of which only the rounded figures are on record.
ROUNDED = "benchmarks-gpu-rounded.json"
OTHER_KERNEL = "with our other kernel"
SHORT_HEADER = ["Op and workload", "ms", "Best rival", "Ratio"]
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


def raced(results):
    """A `Result` for each row that has a rival and times the kernel that runs by default."""
    found = []
    for row in results["rows"]:
        name, rival = _best_rival(row)
        if rival and OTHER_KERNEL not in row["name"]:
            ours = _time(row["ours"])
            found.append(Result(_title(row), ours, name, _time(rival) / ours))
    return found


def published(kind):
    return json.loads((DOCS / f"benchmarks-{kind}.json").read_text("utf-8"))


def rounded_rows(results):
    """The rows of `ROUNDED` that go with a run: on the same device, those of families it lacks."""
    record = json.loads((DOCS / ROUNDED).read_text("utf-8"))
    if record["device"] != results["machine"]["device"]:
        return []
    timed = by_family(raced(results))
    return [row for row in record["rows"] if family_of(row["name"]) not in timed]


def manuals_results(results):
    rows = [row for row in rounded_rows(results) if OTHER_KERNEL not in row["name"]]
    return raced(results) + [Result(**row) for row in rows]


def _span(low, high):
    if _number(low) == _number(high):
        return f"{_number(low)}×"
    return f"{_number(low)} to {_number(high)}×"


def _short_cells(result):
    ms = "" if result.ms is None else _number(result.ms)
    return [result.name, ms, result.rival, f"**{_span(result.ratio, result.highest)}**"]


def full_table(kind):
    """Every published row of one kind of machine."""
    results = published(kind)
    lines = [_short_cells(Result(**row)) for row in rounded_rows(results)]
    if not lines:
        return table(results)
    return f"{table(results)}\n\nQueued times, from {ROUNDED}:\n\n{_markdown(SHORT_HEADER, lines)}"


def _host_section(results):
    ratios = [1 / result.ratio for result in raced(results)]
    slower = [ratio for ratio in ratios if ratio > 1]
    return (
        f"On {results['machine']['device']}, our calls cost the host {_number(min(ratios))} to "
        f"{_number(max(ratios))} times as much as their best rival's, and more in {len(slower)} "
        f"of the {len(ratios)} rows that have one."
    )


def section(results):
    """The manual's summary of a run."""
    machine = results["machine"]
    if machine["kind"] == "host":
        return _host_section(results)
    everything = manuals_results(results)
    families = by_family(everything)
    rows = shown(families)
    header = SHORT_HEADER
    lines = [_short_cells(result) for result in rows]
    if len(rows) == len(families):
        header = [*header, "Its family"]
        for cells, members in zip(lines, families.values(), strict=True):
            cells.append(_span(members[0].ratio, members[-1].highest))
    below_two = [result for result in everything if result.ratio < 2]
    below_one = [result for result in everything if result.ratio < 1]
    return (
        f"On {machine['device']}, with {_versions(machine)}. Of the {len(everything)} rows that "
        f"have a rival, **{len(below_two)} are below 2×, and {len(below_one)} of those below 1×**."
        f"\n\n![Every row's ratio, by op family](benchmarks-{machine['kind']}.png)"
        f"\n\n{_markdown(header, lines)}"
    )


def chart(results, device):
    """A line for each family, with a dot for each of its results."""
    families = by_family(results)
    figure = Figure(figsize=(9, 1.2 + 0.28 * len(families)), layout="constrained")
    axes = figure.subplots()
    for y, members in enumerate(families.values()):
        ends = {ratio for result in members for ratio in (result.ratio, result.highest)}
        ratios = sorted(ends, reverse=True)  # so that no win covers a loss
        colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
        axes.scatter(ratios, [y] * len(ratios), s=28, c=colors, alpha=0.55, linewidths=0)
        axes.scatter(median(members).ratio, y, s=170, c="black", marker="|")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(families)), list(families))
    axes.set_ylim(len(families) - 0.4, -0.6)
    axes.set_xlabel("The best rival's time over ours. A black stroke marks the family's median.")
    axes.set_title(device)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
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
        chart(raced(results), results["machine"]["device"]).savefig(folder / "chart.png")


def publish(results):
    """Replaces the manual's data, chart and summary for this kind of machine."""
    kind = results["machine"]["kind"]
    summary = section(results)
    save(results, DOCS / f"benchmarks-{kind}.json")
    if kind != "host":
        figure = chart(manuals_results(results), results["machine"]["device"])
        figure.savefig(DOCS / f"benchmarks-{kind}.png")
    page = DOCS / "benchmarks.md"
    between = rf"(?s)(?<=<!-- {kind} -->\n).*(?=\n<!-- /{kind} -->)"
    page.write_text(re.sub(between, lambda _: summary, page.read_text("utf-8")), "utf-8")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument(
        "runs", nargs="*", default=[], type=Path, help="merge these results.json into the manual"
    )
    action.add_argument("--table", choices=["cpu", "gpu", "host"], help="print every published row")
    options = parser.parse_args(arguments)
    if options.table:
        print(full_table(options.table))
    else:
        publish(merged([json.loads(path.read_text("utf-8")) for path in options.runs]))


if __name__ == "__main__":
    main()
