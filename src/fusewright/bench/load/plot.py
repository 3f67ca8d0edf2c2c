"""A load's throughput and latencies against its concurrency, drawn by matplotlib."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fusewright.bench.load.levels import Load

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def drawn(load: Load) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.4), layout="constrained")
    rate, first, between = panels = figure.subplots(1, 3)
    for i, url in enumerate(dict.fromkeys(x.url for x in load.levels)):
        own = sorted((x for x in load.levels if x.url == url), key=lambda x: x.clients)
        clients, label = [x.clients for x in own], url.replace("$", r"\$")
        rate.plot(clients, [x.tokens_per_second for x in own], f"o-C{i % 10}", label=label)
        for key, line in {"p50": "o-", "p95": "o:"}.items():
            first.plot(clients, [x.first_token_ms[key] for x in own], f"{line}C{i % 10}")
            between.plot(clients, [x.between_tokens_ms[key] for x in own], f"{line}C{i % 10}")
    counts = sorted({x.clients for x in load.levels})
    titles = "Output tokens a second", "First token, ms", "Between tokens, ms"
    for axes, title in zip(panels, titles, strict=True):
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, [*map(str, counts)])
        axes.set(title=title, xlabel="Clients", ylim=(0, None))
    rate.legend()
    first.legend(first.lines[:2], ["median", "95th percentile"])
    return figure
