"""Episodes and policies from tables, and from environments that only Gymnasium can run."""
