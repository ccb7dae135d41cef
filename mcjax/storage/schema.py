"""What a file of today's format holds. docs/saving.md describes the formats.

The file follows this list, and not the classes. A class may gain a field that has a default, and
files stay as they are. To save that field, or to rename or drop one, change the list, raise
`VERSION`, and add the step to `migrations.py`.
"""

VERSION = 3

_RESULT = (
    "q v policy visits q_stderr v_stderr q_effective_size v_effective_size num_episodes num_steps "
    "num_cut history state fault title seconds diagnosis"
)

_FIELDS = {
    "Result": _RESULT,
    "Fit": f"{_RESULT} labels log_digest log_episodes",
    "Labels": "states actions state_columns",
    "History": "episodes mean_return mean_length cut_share metrics",
    "Sweep": "_blocks _places _keys episodes seconds axes",
    "Block": "result curves optimum predicts diagnoses",
    "Count": "high low",
    "Table": "visits log_scale weight mean weight_error mean_error weight_square cross spread",
    "PredictionState": "v q policy discount num_episodes",
    "OffPolicyState": "v q policy behavior discount num_episodes",
    "Averages": "weighted ordinary",
    "ControlState": (
        "q policy legal discount num_episodes starts behavior steps_used iteration free_loops "
        "smoothed cuts news_age reached"
    ),
    "Iteration": "q done size cuts last_gain",
    "Starts": "pairs count turn",
    "Reached": "numbers leaves filled count",
    "Cuts": "sums scale correction matters",
    "CutSums": "discounts assumed used ends",
}

# The saved fields of each class, by its name in a file.
FIELDS = {f"mcjax.{name}": fields.split() for name, fields in _FIELDS.items()}
