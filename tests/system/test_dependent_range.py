"""A dependent range during a ramp with an overshoot, against a C IOC."""

from toy_machine import START_SETTINGS

MAX_DIFFERENCE = 2.6  # of b - a, which starts at this value


def test_dependent_range_holds_after_every_put_of_move_and_undo(start_toy_agent):
    harness = start_toy_agent({"inputs.b.at_most": f"a + {MAX_DIFFERENCE}", "inputs.b.tune.approach": "above"})
    updates = {knob: harness.monitor(f"TOY:{knob.upper()}:SP") for knob in START_SETTINGS}
    proposal_id = harness.propose()
    for verb, expected_state in (("ACCEPT", "APPLIED"), ("UNDO", "IDLE")):
        assert harness.put(f"TWIN:{verb}", proposal_id), harness.message
        assert harness.wait_for_outcome() == expected_state, harness.message

    assert max(updates["b"]) > START_SETTINGS["b"] + 0.1
    setpoints = dict(START_SETTINGS)
    puts = sorted((value.raw_stamp, knob, value) for knob, values in updates.items() for value in values)
    for _, knob, value in puts:
        setpoints[knob] = value
        assert setpoints["b"] - setpoints["a"] <= MAX_DIFFERENCE + 1e-6
