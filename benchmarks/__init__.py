"""Measurements of speed and of statistical behaviour. Run each as python -m benchmarks.NAME."""
