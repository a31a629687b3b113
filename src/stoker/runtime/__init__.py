"""What the parts of one run share: its settings, threads and buffers, and the statistics that they keep."""
