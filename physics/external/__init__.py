"""Run a user's simulator, a function or a command, as a tracker."""
