"""Online calibration: `observer` averages readings into observations, and `calibrator` schedules their fits."""
