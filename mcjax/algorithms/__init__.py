"""One file an algorithm, each with `init`, `behavior` and `update`."""
