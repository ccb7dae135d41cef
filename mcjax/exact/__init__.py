"""Exact values by dynamic programming, in float64 on the host."""

from mcjax.exact.horizon import Plan
from mcjax.exact.solvers import Solution, exact_values, solve

__all__ = ["Plan", "Solution", "exact_values", "solve"]
