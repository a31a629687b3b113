"""Stoker beside its peers, a file for each family of jobs.

Libraries are imported inside functions, so that a contender's process holds only its own.
"""
