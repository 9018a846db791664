"""The web console: a Channel Access client that serves a web page."""
