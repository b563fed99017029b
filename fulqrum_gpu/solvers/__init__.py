"""Eigensolvers, starting vectors and results."""
