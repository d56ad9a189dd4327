"""What every fit answers. Each estimand is written once, for all models."""
