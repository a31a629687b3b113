"""Builds `loader.report()`: costs.py times the steps, verdict.py names the limit, advice.py the fix."""

from stoker.reporting.report import Report, report_on
from stoker.reporting.setup import Setup

__all__ = ["Report", "Setup", "report_on"]
