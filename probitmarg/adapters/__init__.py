"""Results that answer the three questions, and the only code that reads statsmodels' internals."""
