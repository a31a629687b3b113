"""What every other layer shares: columns, errors, keyed randomness and the three protocols."""
