"""Subspaces, the forms in which their vectors are stored, and states; no integrals."""
