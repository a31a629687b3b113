"""Runs contenders in processes of their own, in turns. It knows no workload."""
