"""Which column of a table plays which role."""

import numbers
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mcjax.logs.sources import HEAD_ROWS, Source

Roles = Mapping[str, str | int | Sequence[str | int] | None]  # names, or positions from 0


class Schema(NamedTuple):
    """The roles of one kind of table."""

    synonyms: dict[str, str]  # for each role, its other names, separated by spaces
    required: tuple[str, ...]
    example: str


_STATE = "s obs observation state_id state_index context"
_ACTION = "a act action_id action_index arm item_id treatment"

LOG = Schema(
    {
        "episode": "ep episode_id ep_id eps_id episode_index episode_idx episode_number trajectory "
        "trajectory_id traj traj_id session session_id",
        "step": "t time_step step_id step_index step_idx step_number",
        "state": _STATE,
        "action": _ACTION,
        "reward": "r rew click",
        "behavior_prob": "behaviour_prob behavior_probability behaviour_probability prob "
        "probability propensity propensity_score pscore action_prob action_probability "
        "logging_prob pi_b",
        "terminated": "done terminal is_terminal is_done termination finished",
        "truncated": "timeout truncation is_truncated",
    },
    ("action", "reward"),
    "{'episode': 0, 'state': 1, 'action': 2, 'reward': 3, 'behavior_prob': 4}",
)
POLICY = Schema(
    {
        "state": _STATE,
        "action": _ACTION,
        "probability": "p prob pi pi_e target_prob target_probability action_prob "
        "action_probability",
    },
    ("action",),
    "{'state': 0, 'action': 1, 'probability': 2}",
)


class Columns(NamedTuple):
    """Where a table keeps what."""

    positions: dict[str, list[int]]  # of each role that it has; only states can have several
    header: list[str]  # empty if there is none
    width: int  # later columns must be empty
    first_record: int
    skipped: list[str]  # the lines above the header, or above the first record
    unused: list[str]

    def name(self, position: int) -> str:
        named = position < len(self.header) and self.header[position]
        return f"column {self.header[position]!r}" if named else f"column {position}"


def plain(name: str) -> str:
    """A column's name without letter case, spaces, punctuation or a plural s."""
    return re.sub(r"(?<=..)s$", "", re.sub(r"[\W_]", "", name.casefold()))


def find_columns(source: Source, schema: Schema, given: Roles | None) -> Columns:
    """Match the roles of `schema` with the names or positions `given`, or else by synonyms."""
    chosen = _check_given(schema, given)
    header, first, width, skipped = source.header, 0, len(source.types), []
    if header is None:
        head = source.records(0, HEAD_ROWS)
        header, first = _find_header(source, schema, chosen, head)
        width = max((k + 1 for k, cell in enumerate(header or head[first]) if cell), default=0)
        above = head[: first - bool(header)]
        skipped = [" ".join(filter(None, row)) for row in above if any(row)]
        if not header:
            width = max(width, 1 + max(key for keys in chosen.values() for key in keys))
            width = min(width, len(source.types) - 1)

    positions = {
        role: [_locate(source, header, width, role, key) for key in keys]
        for role, keys in chosen.items()
    }
    taken = [position for found in positions.values() for position in found]
    if len(set(taken)) < len(taken):
        raise ValueError("columns gives one column two roles: give each role its own.")
    free = {place: name for place, name in enumerate(header[:width]) if place not in taken}
    for role in [role for role in schema.synonyms if role not in chosen]:
        positions[role] = _by_synonym(source, schema, role, free)
    for role in schema.required:
        if not positions[role]:
            raise ValueError(
                f"{source.name} has no {role} column among {_listed(header)}: name it with "
                f"columns={{{role!r}: ...}}."
            )
    used = {position for found in positions.values() for position in found}
    unused = [name for place, name in free.items() if name and place not in used]
    positions = {role: found for role, found in positions.items() if found}
    return Columns(positions, header, width, first, skipped, unused)


def _check_given(schema: Schema, given: Roles | None) -> dict[str, list[Any]]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"columns must be a dictionary such as {schema.example}, got {given!r}.")
    chosen = {}
    for role, value in (given or {}).items():
        if role not in schema.synonyms:
            raise ValueError(f"columns has {role!r}; the roles are {', '.join(schema.synonyms)}.")
        keys = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
        valid = all(isinstance(k, str | numbers.Integral) and not isinstance(k, bool) for k in keys)
        if not valid or (len(keys) > 1 and role != "state"):
            raise ValueError(
                f"columns[{role!r}] is {value!r}: give a name, a position from 0, or None. Only "
                "the state can have a list of them."
            )
        chosen[role] = keys
    return chosen


def _find_header(
    source: Source, schema: Schema, chosen: dict[str, list[Any]], head: list[list[str]]
) -> tuple[list[str], int]:
    """The header, if there is one, and the number of the first record after it."""
    names = {plain(name) for role in schema.synonyms for name in _role_names(schema, role)}
    names |= {plain(key) for keys in chosen.values() for key in keys if isinstance(key, str)}
    # Titles are shorter than the table, so a full row with a number in it is data.
    filled = [sum(map(bool, row)) for row in head]
    usual = statistics.median_high([count for count in filled if count] or [1])
    has_number = [any(re.fullmatch(r"[-+]?\d[\d.,eE+-]*", cell) for cell in row) for row in head]
    full = [count >= usual for count in filled]
    data = next((i for i in range(len(head)) if full[i] and has_number[i]), len(head))
    scores = [len(names & {plain(cell) for cell in row}) for row in head[: data + 1]]
    # A row of data can hold a label such as "a", which is also a column's name.
    if data < len(head) and scores[data] < 2:
        scores[data] = 0
    if max(scores, default=0):
        best = scores.index(max(scores))
        return head[best], best + 1
    by_position = all(not isinstance(key, str) for keys in chosen.values() for key in keys)
    if not (by_position and all(chosen.get(role) for role in schema.required)):
        start = next((row for row, is_full in zip(head, full, strict=True) if is_full), [])
        raise ValueError(
            f"{source.name} has no header that names its columns; it starts with {_listed(start)}. "
            "Separate cells with commas, semicolons, tabs or bars, and give the columns' names or "
            f"positions, such as columns={schema.example}."
        )
    # With no header, any row with a number in it may be data, even a short one.
    return [], has_number.index(True) if any(has_number) else 0


def _role_names(schema: Schema, role: str) -> list[str]:
    return [role, *schema.synonyms[role].split()]


def _by_synonym(source: Source, schema: Schema, role: str, free: dict[int, str]) -> list[int]:
    for names in ([role], _role_names(schema, role)):
        wanted = set(map(plain, names))
        found = [position for position, name in free.items() if plain(name) in wanted]
        if len(found) > 1:
            raise ValueError(
                f"{source.name}: each of the columns {_listed([free[k] for k in found])} could be "
                f"the {role}. Choose with columns={{{role!r}: ...}}."
            )
        if found:
            return found
    parts = re.compile(r"(state|obs|observation)\d+")
    return [k for k, name in free.items() if role == "state" and parts.fullmatch(plain(name))]


def _locate(source: Source, header: list[str], width: int, role: str, key: str | int) -> int:
    if not isinstance(key, str):
        if not 0 <= key < width:
            raise ValueError(
                f"columns[{role!r}] is {key}, but {source.name} has columns 0 to {width - 1}."
            )
        return int(key)
    found = [position for position, name in enumerate(header) if name == key]
    found = found or [k for k, name in enumerate(header) if name and plain(name) == plain(key)]
    if len(found) != 1:
        raise ValueError(
            f"{source.name} has {len(found) or 'no'} columns called {key!r} among "
            f"{_listed(header)}: give the {role} by its name or its position from 0."
        )
    return found[0]


def _listed(names: list[str]) -> str:
    shown = [repr(name[:60]) for name in names if name]
    return ", ".join(shown[:20]) + (", ..." if len(shown) > 20 else "") or "nothing"
