"""Plan moves and execute them as guarded ramps."""
