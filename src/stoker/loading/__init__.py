"""From the arguments of a `Loader` to a plan and an engine."""
