"""What all the plots share: axes, colours, legends and plain text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes

from mcjax.core.checks import import_extra

type Where = "Axes | Iterable[Axes] | None"  # what a caller may give as `ax`
Tables = dict[str, np.ndarray]  # what to draw, by the title of its panel

# Okabe and Ito's palette, which people with any common colour blindness can tell apart.
BLUE, RED, GREEN, PINK = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
ORANGE, SKY, INK, GREY = "#e69f00", "#56b4e9", "#222222", "#999999"
PALETTE = (BLUE, RED, GREEN, PINK, ORANGE, SKY)
# It has no white, which is kept for entries that are not known.
COLOR_MAP = "viridis"

_MOST_COLUMNS = 4


def matplotlib(module: str) -> ModuleType:
    """One of Matplotlib's modules."""
    return import_extra(f"matplotlib.{module}", extra="plot", needed_by="mcjax.plot")


def literal(text: object) -> str:
    """`text` as Matplotlib needs it, so that dollar signs start no formula."""
    return str(text).replace("$", r"\$")


def named(name: str, given: object) -> dict[str, Any]:
    """A dictionary of things to draw, by title. A lone thing has an empty title."""
    if not isinstance(given, Mapping):
        return {"": given}
    if not given:
        raise ValueError(f"{name} is an empty dictionary: give at least one thing to draw.")
    return {str(title): item for title, item in given.items()}


def panels(
    ax: Where,
    titles: Sequence[str],
    size: tuple[float, float],
    *,
    columns: int | None = None,
    margin: float = 0.0,
    projection: str | None = None,
) -> np.ndarray:
    """One titled `Axes` a title: those in `ax`, parts of a lone `ax`, or else a new figure's.

    `size` is a panel's in inches, and `margin` the width to add for a legend or a colour bar.
    """
    count = len(titles)
    columns = columns or min(count, _MOST_COLUMNS)
    rows = math.ceil(count / columns)
    if ax is None:
        inches = size[0] * columns + margin, size[1] * rows
        figure = matplotlib("pyplot").figure(figsize=inches, layout="constrained")
        axes = [
            figure.add_subplot(rows, columns, 1 + index, projection=projection)
            for index in range(count)
        ]
    else:
        axes = given_axes(ax)
        if len(axes) == 1 < count:
            axes = _divide(axes[0], rows, columns, count, projection)
        if len(axes) != count:
            raise ValueError(f"ax holds {len(axes)} axes, but this plot has {count} panels.")
        if any((each.name == "3d") != (projection == "3d") for each in axes):
            raise ValueError(f"This plot needs axes made with projection={projection!r}.")
    for each, title in zip(axes, titles, strict=True):
        if title:
            each.set_title(literal(title), fontsize="medium")
    return np.array(axes, object)


def given_axes(ax: Where) -> list[Axes]:
    """The user's `ax` as a flat list."""
    axes = list(np.ravel(np.array(ax, object)))
    if not all(isinstance(each, matplotlib("axes").Axes) for each in axes):
        raise TypeError(f"ax must be a Matplotlib Axes, or several; got {ax!r}.")
    return axes


def _divide(ax: Any, rows: int, columns: int, count: int, projection: str | None) -> list[Any]:
    ax.set_axis_off()
    # The rest of each share is for titles and labels.
    width, height = 0.78 / columns, 1 if rows == 1 else 0.72 / rows
    corners = [(column / columns, 1 - row / rows) for row, column in np.ndindex(rows, columns)]
    return [
        ax.inset_axes((left, top - height, width, height), projection=projection)
        for left, top in corners[:count]
    ]


def chart(ax: Where, size: tuple[float, float] = (7.6, 3.8)) -> Any:
    """One `Axes` for lines, points or bars."""
    tidy(panel := panels(ax, [""], size)[0])
    return panel


def tidy(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#e8e8e8", linewidth=0.8)
    ax.set_axisbelow(True)


def legend(ax: Any, handles: Mapping[str, Artist]) -> None:
    """A legend to the right of `ax`, where it hides nothing."""
    if handles:
        # Labels that are passed by hand may begin with an underscore.
        labels = list(map(literal, handles))
        place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "borderaxespad": 0.2}
        style = {"frameon": False, "fontsize": "small", "handlelength": 2.4}
        ax.legend(list(handles.values()), labels, **style, **place)


def patch(color: object, **style: object) -> Artist:
    """A legend's sample of a filled area."""
    return matplotlib("patches").Patch(facecolor=color, **style)


def outline(ax: Axes, row: int, column: int, color: str) -> None:
    """Frame one cell of an image, just inside its edge."""
    frame = matplotlib("patches").Rectangle((column - 0.47, row - 0.47), 0.94, 0.94)
    frame.set(fill=False, edgecolor=color, linewidth=1.6)
    ax.add_patch(frame)


def rule_cells(ax: Any, shape: tuple[int, ...], color: str = "white", width: float = 1.0) -> None:
    """Draw the lines between an image's cells, in place of the frame."""
    rows, columns = (np.arange(size + 1) - 0.5 for size in shape[:2])
    style = {"colors": color, "linewidth": width, "clip_on": False, "zorder": 1}
    ax.hlines(rows, columns[0], columns[-1], **style)
    ax.vlines(columns, rows[0], rows[-1], **style)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0, labelsize="small")
    ax.grid(False)


def color_bar(ax: Axes, image: Any, label: str) -> None:
    """A scale beside `ax`. It takes no room from it, so panels keep one size."""
    bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.04, 0, 0.04, 1)), label=label)
    bar.outline.set_visible(False)
    bar.ax.tick_params(labelsize="small")


def write_numbers(ax: Any, image: Any, table: np.ndarray, form: str, size: Any = "small") -> None:
    """Print each known entry of `table` in its cell, light on dark and dark on light."""
    for row, column in np.argwhere(~np.isnan(table)):
        value = table[row, column]
        *color, opacity = image.cmap(image.norm(value))
        dark = opacity and np.dot(color, (0.3, 0.6, 0.1)) < 0.5
        style = {"ha": "center", "va": "center", "color": "white" if dark else INK}
        ax.text(column, row, format(value, form), fontsize=size, **style)
