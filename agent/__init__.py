"""The agent process. `agent.py` connects its components.

`pv/` reads the machine's PVs, `prediction/` publishes the model's predictions, and `observation/` calibrates them.
`control/` decides what to propose and write, and `request_executor.py` performs the I/O.
"""
