"""Stoker inside training frameworks. Only this package imports torch."""
