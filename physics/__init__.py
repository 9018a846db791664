"""The tracker API, external simulators and the I/O-free virtual machine."""
