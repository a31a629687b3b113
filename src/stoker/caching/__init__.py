"""`Dataset.cache`: rows kept on disk. Start at `node`."""
