"""Presenting results as Markdown tables, and as a plot of latency against throughput."""


def table(title, rows):
    """Format `rows`, a dict of dicts of numbers, as a Markdown table."""
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    lines = [[title, *columns], ["---", *["---:"] * len(columns)]]
    lines += [[name, *(_number(row.get(key)) for key in columns)] for name, row in rows.items()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 200 else f"{value:.{2 if value >= 1 else 3}f}"


def plot(curve, path):
    """Plot each system's latency against its throughput, by number of streams, into `path`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import StrMethodFormatter

    figure = Figure(figsize=(7.5, 4.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for side in next(iter(curve.values())):
        points = {
            count: (at[side]["items_per_s"], at[side]["p50_ms"]) for count, at in curve.items()
        }
        style = "o-" if side.startswith("Recurra") else "s--"
        (line,) = axes.loglog(*zip(*points.values(), strict=True), style, label=side, markersize=4)
        for count, point in points.items():
            offset = {"xytext": (4, -8), "textcoords": "offset points"}
            axes.annotate(count, point, color=line.get_color(), fontsize=7, **offset)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.set(
        title="One token a chunk, on one core. Labels give the number of streams.",
        xlabel="tokens a second",
        ylabel="median round trip, ms",
    )
    axes.grid(which="both", alpha=0.25)
    axes.legend()
    figure.savefig(path)
