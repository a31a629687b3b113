"""Runs a plan: reads ahead, makes batches in order, and keeps to the byte budget."""
