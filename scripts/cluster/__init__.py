"""The parts of scripts/check_cluster."""
