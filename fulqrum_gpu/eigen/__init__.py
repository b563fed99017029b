"""Eigensolvers for a real symmetric operator that is spread over ranks; no chemistry."""
