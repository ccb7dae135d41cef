"""Comparing counts with probabilities."""

import numpy as np


def assert_frequencies(counts, probs):
    """Require `counts` within five standard errors of `probs`, and none where it is impossible."""
    counts, probs = np.asarray(counts), np.asarray(probs)
    total = counts.sum(-1, keepdims=True)
    # The extra count covers outcomes too rare for the normal approximation.
    allowed = 5 * np.sqrt(total * np.abs(probs * (1 - probs))) + (probs > 0)
    np.testing.assert_array_less(np.abs(counts - total * probs), allowed + 1e-6)


def assert_within_error(estimates, stderr, exact):
    """Require `estimates` within five of their standard errors of `exact`, and none missing."""
    estimates, stderr = np.asarray(estimates, float), np.asarray(stderr, float)
    assert np.isfinite(estimates).all() and np.isfinite(stderr).all()
    rounding = 1e-5 * (1 + np.abs(exact))
    np.testing.assert_array_less(np.abs(estimates - exact), 5 * stderr + rounding)
