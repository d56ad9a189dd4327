"""Arrays, Newton's method, interpolation, Gauss–Hermite rules, threads and progress."""
