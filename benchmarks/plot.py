"""Turns per second beside the peers and the limit: on `research` if it ran, or else on the replays."""

from pathlib import Path

from matplotlib.figure import Figure


def _label(row: dict) -> str:
    if row.get("runner", "intentkv") != "intentkv":
        return row["runner"]
    return "IntentKV, full cache" if row["policy"] == "full" else f"IntentKV, budget {row['budget']:,}"


def write_plot(path: Path, results: dict[str, list[dict]]) -> None:
    rows = sorted(results.get("research") or results.get("replay", []), key=lambda row: row["turns_per_second"])
    canvas = Figure(figsize=(7.5, 1.5 + 0.4 * len(rows)), layout="constrained")
    axes = canvas.subplots()
    colours = ["C0" if "budget" in _label(row) else "darkgrey" for row in rows]
    bars = axes.barh(list(map(_label, rows)), [row["turns_per_second"] for row in rows], color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set(xlabel="turns per second", xmargin=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if results.get("research") and results.get("ceilings"):
        device, full, *_ = results["ceilings"]
        axes.axvline(
            full["turns_per_second"], color="black", linestyle="--", label="computed limit of any\n16-bit full cache"
        )
        axes.legend(loc="lower right", frameon=False)
        axes.set_title(f"Research agents: Qwen3-8B's shape, random weights, one {device['device']}", fontsize=10)
    canvas.savefig(path, dpi=120)
