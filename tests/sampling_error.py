"""Comparing counts with probabilities."""

import numpy as np


def assert_frequencies(counts, probs):
    """Require `counts` within five standard errors of `probs`, and none where it is impossible."""
    counts, probs = np.asarray(counts), np.asarray(probs)
    total = counts.sum(-1, keepdims=True)
    # The extra count covers outcomes too rare for the normal approximation.
    allowed = 5 * np.sqrt(total * np.abs(probs * (1 - probs))) + (probs > 0)
    np.testing.assert_array_less(np.abs(counts - total * probs), allowed + 1e-6)
