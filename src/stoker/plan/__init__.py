"""Pure arithmetic on row numbers: which rows go in which batch. Nothing here reads data."""
