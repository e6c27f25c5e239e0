"""Draws docs/speed.png from the first table of docs/performance.md, where the figures stand."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
FASTER, SLOWER = "#2a6fb0", "#c8641e"


def bars_by_peer() -> dict[str, dict[str, float]]:
    page = (DOCS / "performance.md").read_text("utf-8")
    table = next(part for part in page.split("\n\n") if part.startswith("|"))
    bars: dict[str, dict[str, float]] = {}
    for row in table.splitlines()[2:]:
        work, peer, _, ratio = (cell.strip(" *") for cell in row.split("|")[1:5])
        bars.setdefault(peer, {})[work] = float(ratio)
    return bars


def draw(bars: dict[str, dict[str, float]]) -> Figure:
    heights = [len(each) + 0.4 for each in bars.values()]
    picture = Figure(figsize=(8, 0.22 * sum(heights) + 2), dpi=120)
    picture.set_layout_engine("constrained", w_pad=0.15, h_pad=0.08)
    panels = picture.subplots(len(bars), sharex=True, height_ratios=heights)
    for axes, (peer, ratios) in zip(panels, bars.items(), strict=True):
        colours = [FASTER if ratio > 1 else SLOWER for ratio in ratios.values()]
        drawn = axes.barh(list(ratios), list(ratios.values()), height=0.7, color=colours)
        axes.bar_label(drawn, padding=3, fontsize=9, backgroundcolor="white", zorder=0.9)
        axes.axvline(1, color="black", linewidth=0.8, zorder=0.5)
        axes.set_ylim(len(ratios) - 0.3, -0.7)
        axes.set_title(f"Against {peer}", loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0, labelsize=9)
    panels[-1].set_xlabel("lmkit's speed as a multiple of the peer's, on a CPU. The line is a tie.")
    return picture


if __name__ == "__main__":
    draw(bars_by_peer()).savefig(DOCS / "speed.png")
