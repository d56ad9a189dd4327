"""The engine for nested random terms: adaptive Gauss–Hermite quadrature that checks itself."""
