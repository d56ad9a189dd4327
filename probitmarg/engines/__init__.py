"""Likelihoods and their maxima. Only an engine knows how it integrates."""
