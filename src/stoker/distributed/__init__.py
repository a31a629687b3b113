"""Finds this process's rank, and keeps the ranks' loaders in step. It never imports torch itself."""
