"""From an epoch's counts to `loader.report()`: costs.py, then verdict.py, then advice.py."""

from stoker.reporting.report import Report, report_on
from stoker.reporting.setup import Setup

__all__ = ["Report", "Setup", "report_on"]
