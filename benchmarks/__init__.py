"""Timings and learning results. Run each module with `python -m benchmarks.NAME`."""
