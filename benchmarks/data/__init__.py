"""Makes the data that the workloads read, once, in the work folder."""
