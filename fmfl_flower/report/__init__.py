"""What people read: a run's report, a comparison of runs, and a silo's statement."""

from fmfl_flower.report.pages import write_comparison, write_report

__all__ = ["write_comparison", "write_report"]
