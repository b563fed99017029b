"""The Hamiltonian operator, its density matrices and its memory plan."""
