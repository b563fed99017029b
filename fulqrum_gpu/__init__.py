"""Selected-CI eigensolver for GPUs and CPUs."""
