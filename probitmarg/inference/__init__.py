"""From a fit's scores and information to covariances, degrees of freedom, intervals and tests."""
