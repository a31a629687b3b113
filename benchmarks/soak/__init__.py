"""Long runs in which things go wrong. `python -m benchmarks.soak` runs them all."""
