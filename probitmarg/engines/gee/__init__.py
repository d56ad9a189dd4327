"""The engine for generalized estimating equations, with the named working correlations."""
