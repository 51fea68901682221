"""Before a run: whether it fits, what it will cost, and whether the machines are ready."""
