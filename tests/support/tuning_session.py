"""Tune a synthetic machine with a `SimulatedAgent`, accepting every proposal and recording each move."""

from machine_family import OBJECTIVE

from beamtwin.agent.control.commands import CommandRefusedError

GOAL_SCORE = 98  # % of the optimum


def describe_move(machine, start, end, predicted_improvement):
    """Return a record of the move from settings `start` to `end`. `predicted_improvement` is (mean, low, high)."""
    sign = 1 if machine.response.goal == "maximize" else -1
    outputs = [machine.compute_outputs(settings) for settings in (start, end)]
    scores = [float(machine.convert_to_score(values[0])) for values in outputs]
    if machine.response.goal == "target":
        true_improvement = (scores[1] - scores[0]) / 100
    else:
        true_improvement = sign * (outputs[1][0] - outputs[0][0])
    moved = [name for name, is_moved in zip(machine.knobs, start != end, strict=True) if is_moved]
    return {
        "score": scores[1],
        "score_change": scores[1] - scores[0],
        "score_noise": float(machine.compute_score_noise(start)),
        "gain": list(predicted_improvement),
        "true_gain": float(true_improvement),
        "moved_count": len(moved),
        "moved_idle_count": len(set(moved) & set(machine.idle_knobs)),
    }


def run_session(agent, max_move_count):
    """Wait, propose and accept until NO_GAIN or `max_move_count`. Return the moves and the reason for stopping."""
    machine = agent.machine
    compute_cost = agent.config.objectives[OBJECTIVE].compute_cost
    moves = []
    agent.wait(machine.rest_seconds)
    while len(moves) < max_move_count:
        try:
            draft = agent.propose()
        except CommandRefusedError as error:
            return moves, str(error)
        if not draft.options:
            return moves, draft.note
        start = agent.settings
        option = draft.options[0]
        before = draft.snapshot.calibration.observed_outputs[OBJECTIVE]
        agent.apply_option(option)
        agent.wait(machine.rest_seconds)
        after = agent.wait_for_observation().get(OBJECTIVE, 0.0)  # there is none if the beam was lost
        move = describe_move(machine, start, agent.settings, option.improvements[OBJECTIVE])
        move["measured_gain"] = compute_cost(before) - compute_cost(after)
        moves.append(move | {"is_probe": option.is_probe, "set_aside": agent.predictor.calibration.model_free_outputs})
    return moves, "the move limit"


def count_moves_to_goal(scores, goal_score=GOAL_SCORE):
    """Return how many moves first reached `goal_score`, or infinity if none did."""
    return next((count for count, score in enumerate(scores, 1) if score >= goal_score), float("inf"))
