"""Integrals and strings as checked, immutable values."""
