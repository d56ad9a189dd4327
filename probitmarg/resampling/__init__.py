"""Refitting to redrawn or simulated data."""
