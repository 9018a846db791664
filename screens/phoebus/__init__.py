"""Generation of Phoebus displays from a config."""
