"""One module per command. Heavy imports are inside the commands, so that `--help` is fast."""
