"""Blackjack's value surfaces and policy charts (Sutton and Barto, figures 5.1 and 5.2)."""

from typing import Any

import numpy as np

from mcjax.envs.blackjack import STICK, Blackjack
from mcjax.plot import canvas

_HANDS = (("usable ace", 1), ("no usable ace", 0))
_CARDS = ["A", *map(str, range(2, 11))]
_HIT_COLOR, _STICK_COLOR = "#f5c266", "#2b83ba"


def draw_values(env: Blackjack, tables: canvas.Tables, scale: Any, ax: canvas.Where) -> np.ndarray:
    surface = ax is None or any(each.name == "3d" for each in canvas.given_axes(ax))
    axes, hands = _panels(env, tables, ax, "3d" if surface else None)
    style = {"cmap": canvas.COLOR_MAP, "norm": scale}
    for each, table in zip(axes, hands, strict=True):
        image = _surface(each, table, style) if surface else _flat_map(each, table, style)
    if not surface:
        canvas.color_bar(axes[-1], image, "value")
    return axes


def draw_policies(env: Blackjack, tables: canvas.Tables, ax: canvas.Where) -> np.ndarray:
    axes, hands = _panels(env, tables, ax, None)
    shades = [_HIT_COLOR, "#f0f0f0", _STICK_COLOR]
    colors = canvas.matplotlib("colors").LinearSegmentedColormap.from_list("stick", shades)
    for each, table in zip(axes, hands, strict=True):
        _flat_map(each, table[..., STICK], {"cmap": colors, "vmin": 0, "vmax": 1})
    samples = {"stick": canvas.patch(_STICK_COLOR), "hit": canvas.patch(_HIT_COLOR)}
    if (np.array(hands).min(-1) > 0).any():
        samples["either"] = canvas.patch(shades[1])
    canvas.legend(axes[max(len(tables), 2) - 1], samples)
    return axes


def _panels(
    env: Blackjack, tables: canvas.Tables, ax: canvas.Where, projection: str | None
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Axes and their tables `[sum, card, ...]`. Each of several tables has a column."""
    titles = [
        f"{title}, {hand}" if title else hand.capitalize() for hand, _ in _HANDS for title in tables
    ]
    hands = [env.as_table(table)[ace] for _, ace in _HANDS for table in tables.values()]
    size, margin = ((3.6, 3.1), 0.3) if projection else ((2.9, 2.9), 0.9)
    columns = max(len(tables), 2)
    axes = canvas.panels(ax, titles, size, columns=columns, margin=margin, projection=projection)
    return axes, hands


def _label_axes(ax: canvas.Axes, cards: range, sums: range, **style: Any) -> None:
    ax.set_xticks(cards, [_CARDS[index] for index in cards])
    ax.set_yticks(sums, [str(12 + index) for index in sums])
    ax.set_xlabel("dealer's card", **style)
    ax.set_ylabel("player's sum", **style)


def _flat_map(ax: canvas.Axes, table: np.ndarray, style: dict[str, Any]) -> canvas.Artist:
    image = ax.imshow(table, origin="lower", interpolation="nearest", **style)
    canvas.rule_cells(ax, table.shape)
    _label_axes(ax, range(10), range(10))
    return image


def _surface(ax: Any, table: np.ndarray, style: dict[str, Any]) -> Any:
    cards, sums = np.meshgrid(range(10), range(10))
    surface = ax.plot_surface(cards, sums, table, edgecolor="white", linewidth=0.3, **style)
    ax.set(xlim=(0, 9), ylim=(0, 9), zlim=(style["norm"].vmin, style["norm"].vmax))
    ax.view_init(elev=26, azim=-55)
    ax.set_box_aspect((1, 1, 0.6), zoom=0.9)
    # The first and the last sum would collide with the labels of the other axes.
    _label_axes(ax, range(0, 10, 3), range(2, 10, 2), labelpad=-3, fontsize="small")
    ax.set_zlabel("value", labelpad=-6, fontsize="small")
    ax.zaxis.set_major_locator(canvas.matplotlib("ticker").MaxNLocator(3, steps=[1, 2, 5]))
    ax.tick_params(labelsize="small", pad=-1)
    for axis in (ax.xaxis, ax.yaxis, ax.zaxis):
        axis.set_pane_color("#f7f7f7")
        axis.line.set_color(canvas.GREY)
    ax.grid(False)
    # The label of the height sticks out, and the next panel must not paint over it.
    ax.set_facecolor("none")
    return surface
