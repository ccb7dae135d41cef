"""One file an algorithm. `protocol.py` says what an algorithm is."""
