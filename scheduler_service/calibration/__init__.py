"""Fits a job's cost constants to the times that its ranks report. Does no I/O."""

from scheduler_service.calibration.calibrator import Calibrator
from scheduler_service.calibration.fit import CostFit, fit_cost
from scheduler_service.calibration.observations import Report, observe

__all__ = ["Calibrator", "CostFit", "Report", "fit_cost", "observe"]
