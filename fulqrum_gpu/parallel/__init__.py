"""Grids, exchange schedules, transports and agreement between ranks; no chemistry."""
