"""Exact values by dynamic programming, in float64 on the host."""

from mcjax.exact.solution import Plan, Solution
from mcjax.exact.solvers import exact_values, solve

__all__ = ["Plan", "Solution", "exact_values", "solve"]
