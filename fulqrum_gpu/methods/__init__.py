"""Finding the lowest states: sectors, P-space, starts, the search, and checkpoints."""
