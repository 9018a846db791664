"""The demo: a virtual machine, the agent and the console, on the loopback interface."""
