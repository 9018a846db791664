"""Client and row source for an EPICS Archiver Appliance."""
