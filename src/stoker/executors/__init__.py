"""Where work runs: in the caller, on threads, in worker processes or on a Ray cluster."""
