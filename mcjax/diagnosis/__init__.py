"""Reasons to doubt a result, each with its remedy."""
