"""The public `read_*` functions: each opens a source and wraps it in a Dataset."""
