"""PV access: `client` connects, `monitors` dispatches updates, and `machine_state` maps readings to variables."""
