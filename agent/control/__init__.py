"""The control core, which decides what to propose and write. It does no I/O: see `requests`.

Every command enters at `command_handler`.

For PROPOSE, `proposal.state_machine` runs `proposal.drafting`, which requests a search, and `proposal.builder`, which
assigns the result its ID, predictions and message.

For ACCEPT, `move.controller` revalidates the proposal with `move.planning`, journals it with `move.journal_entries`,
and writes it in guarded steps with `move.ramp`, which has one `move.knob_ramp` per knob. `move.tuning_run` repeats
drafting and ramping under one ACCEPT.
"""
