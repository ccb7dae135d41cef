"""From returns to estimates: visits, weights and tables."""

from mcjax.estimation.averaging import add_returns
from mcjax.estimation.sequential import add_return, argmax_at, learn_in_order
from mcjax.estimation.table import Table
from mcjax.estimation.visits import VISIT_RULES, Visits, find_visits
