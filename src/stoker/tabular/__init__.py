"""Steps for tables, such as sequences and splits, and checks on where rows and columns came from."""
