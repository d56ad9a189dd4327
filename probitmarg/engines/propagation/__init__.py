"""Any random-effects structure: expectation propagation, then one integral per cluster."""
