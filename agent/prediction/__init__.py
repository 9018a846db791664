"""Prediction PVs. `live`, `arrays` and `whatif` publish the results of the current `predictor`, which `service` holds.

A predictor combines one model's `backend`, `outputs`, `trust`, `installed_calibration` and `encoded_arrays`.
"""
