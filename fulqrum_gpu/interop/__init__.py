"""Adapters for other packages; each module imports the package that it serves."""
