"""Frames to typed columns, formulas to designs, and outcomes with their weights."""
