"""Persistent storage of models, the journal and observations, without torch. See docs/reference/formats.md."""
