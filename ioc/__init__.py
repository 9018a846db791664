"""The Channel Access and PV Access servers of the agent and of the virtual machine."""
