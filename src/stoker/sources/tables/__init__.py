"""Sources of typed columns: Arrow, Parquet, Lance, NumPy and tables in memory."""
