"""The description of each PV, from which the PV reference is generated."""

from . import pvs

# Long descriptions for the manual, in its order. `PVSpec.description` must fit the 40 characters of .DESC.
_IN = "<IN>"
_OUT = "<OUT>"
_ARRAY = "<ARRAY>"
PV_DOCUMENTATION: dict[str, dict[str, str]] = {
    "predictions": {
        pvs.get_prediction_pv(_OUT): "The calibrated prediction, with the timestamp of the newest input",
        pvs.get_sigma_pv(pvs.get_prediction_pv(_OUT)): "Its standard deviation; NaN if unknown",
        pvs.get_raw_prediction_pv(_OUT): "The uncalibrated prediction",
        pvs.get_measured_pv(_OUT): "The measured value, for an output with `measured`",
        pvs.get_residual_pv(_OUT): "Measured minus predicted",
        pvs.get_prediction_pv(_ARRAY): "The prediction of an array output",
        pvs.get_extent_pv(pvs.get_prediction_pv(_ARRAY)): "The lower edge, upper edge and size of each of its axes",
    },
    "status": {
        pvs.TRUST: "The [reliability](../explanations/calibration.md#trust) of the predictions",
        pvs.MESSAGE: "The last event or refused command, then the reason for any alarm on the predictions",
        pvs.HISTORY: "The last 12 events, one per line, newest first",
        pvs.HEARTBEAT: "Increments once per second",
        pvs.MODEL: "The version of the model being served",
        pvs.CONFIG: "A digest of the inputs, knobs, goals and units, which the console compares with its own",
        pvs.get_input_pv(_IN): "The input's value as the agent reads it. For screens: at most five updates per second",
        pvs.PERMITTED: "1 while all permits are satisfied. At most five updates per second",
    },
    "what-if": {
        pvs.get_whatif_pv(_IN): "A trial value. It starts at the machine's value, and is never written to the machine",
        pvs.get_whatif_prediction_pv(_OUT): "The calibrated prediction for the trial values",
        pvs.get_sigma_pv(pvs.get_whatif_prediction_pv(_OUT)): "Its standard deviation; NaN if unknown",
        pvs.WHATIF_MESSAGE: "The reason why the what-if is INVALID; otherwise empty",
    },
    "commands": {
        pvs.CommandName.PROPOSE: "Put 1 to request a proposal. It replaces one that is ready",
        pvs.CommandName.RUN: "Put a number of moves, at least 2, to request a [run](../how-to/operate.md#runs)",
        pvs.CommandName.CHOOSE: "Put an option number, starting at 1, to propose that option under a new ID",
        pvs.CommandName.ACCEPT: "Put the proposal's ID to apply it",
        pvs.CommandName.REJECT: "Put 1 to reject the proposal or cancel a search",
        pvs.CommandName.ABORT: "Put 1 to stop a ramp at the current setpoints",
        pvs.CommandName.UNDO: "Put the ID of the last move to ramp back to its initial setpoints",
        pvs.UNDO_ID: "The ID that `UNDO` accepts; 0 if there is nothing to undo",
        pvs.CommandName.RESTORE: "Put any earlier ID to request a proposal that returns to its initial setpoints",
    },
    "switches": {
        pvs.CommandName.ENABLE: "0 disables all writes to the machine. The initial value is 1",
        pvs.CommandName.AUTO: "1 enables [automatic proposals](../how-to/operate.md#automatic-proposals)",
        pvs.get_override_pv(pvs.CommandName.LOCK, _IN): "1 excludes the knob from all moves",
        pvs.get_override_pv(pvs.CommandName.MIN, _IN): "The knob's lower limit",
        pvs.get_override_pv(pvs.CommandName.MAX, _IN): "The knob's upper limit",
        pvs.get_override_pv(pvs.CommandName.MIN, _OUT): "The constraint's lower bound",
        pvs.get_override_pv(pvs.CommandName.MAX, _OUT): "The constraint's upper bound",
        pvs.get_override_pv(
            pvs.CommandName.WEIGHT, _OUT
        ): "The objective's weight. At least one weight must be positive",
        pvs.get_override_pv(pvs.CommandName.TARGET, _OUT): "The objective's target, if it has one",
    },
    "proposal": {
        pvs.PROPOSAL_ID: "The proposal's ID. It is never reused, and is published after the proposal's values",
        pvs.PROPOSAL_STATE: "The [proposal's state](../how-to/operate.md#states)",
        pvs.PROPOSAL_KIND: "A probe is a move that is chosen mainly for the information that it gives. "
        "An override is predicted to break or worsen a constraint, whose `PROPOSAL:PRED` is then in MINOR alarm",
        pvs.get_proposed_pv(_IN): "The knob's proposed setpoint; for a run, that of the first move",
        pvs.get_proposal_prediction_pv(_OUT): "The prediction for the proposed setpoints",
        pvs.get_sigma_pv(pvs.get_proposal_prediction_pv(_OUT)): "Its standard deviation; NaN if unknown",
        pvs.get_improvement_pvs(_OUT)[0]: "The expected improvement of the objective, in its units",
        pvs.get_improvement_pvs(_OUT)[1]: "The lower bound of the improvement's 95 % interval",
        pvs.get_improvement_pvs(_OUT)[2]: "The upper bound of that interval",
        pvs.get_contribution_pv(
            _IN
        ): "The knob's fraction of the weighted improvement. The fractions sum to 1, or are 0 for a probe",
        pvs.PROPOSAL_OPTIONS: "The number of options for `CHOOSE`: up to five, with several objectives",
        pvs.PROPOSAL_OPTION: "The number of the proposed option. Option 1 is the best for the current weights",
        pvs.get_options_pv(_OUT): "The predicted value of the objective for each option",
        pvs.PROPOSAL_MOVES: "The maximum number of moves in the proposal",
        pvs.PROPOSAL_DONE: "The number of moves that a run has completed",
        pvs.get_travel_bound_pvs(_IN)[
            0
        ]: "The knob's minimum setpoint in a run; for one move, the lower of its start and target",
        pvs.get_travel_bound_pvs(_IN)[1]: "The corresponding maximum",
        pvs.get_result_pv(
            _IN
        ): "The last move's result for the knob. `RUNNING_ON` means that the supply could not be halted",
        pvs.PROPOSAL_TABLE: "The ID, and the current and proposed value of each knob and output, in one update",
    },
    "calibration": {
        pvs.get_gain_pv(
            _IN
        ): "The fitted gain: effective value = gain * input + offset. It reveals a miscalibrated magnet",
        pvs.get_sigma_pv(pvs.get_gain_pv(_IN)): "The gain's standard deviation",
        pvs.get_offset_pv(
            _IN
        ): "The fitted offset, in the input's units. Over a narrow range it is confounded with the gain",
        pvs.get_sigma_pv(pvs.get_offset_pv(_IN)): "The offset's standard deviation",
        pvs.CAL_VISITS: "The calibration's number of [operating points](../explanations/calibration.md#observations)",
        pvs.CAL_MESSAGE: "The calibration's context, and any reason why it is not being updated",
        pvs.CommandName.RESET: "Put 1 to reset the calibration of the current context",
    },
}
