"""Makes batches of a plan's rows, and decides what a failed or dropped row does to its batch."""
