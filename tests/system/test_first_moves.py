"""The first moves on a narrow peak with miscalibrated supplies, through real PVs."""

from machine_family import create_narrow_peak
from pv_session import run_pv_session, start_machine_and_agent


def test_first_moves_on_narrow_peak_improve_score_using_model(harness, monkeypatch):
    monkeypatch.syspath_prepend(harness.directory)  # restores sys.path, to which the machine's module is added
    machine = create_narrow_peak(0, 4)
    start_machine_and_agent(harness, machine, is_trained=False)
    moves = run_pv_session(harness, machine, 3, rest_seconds=2)
    assert moves[0]["score_change"] > -2 * moves[0]["score_noise"]
    assert min(move["score_change"] for move in moves) > -10
    assert max(move["score"] for move in moves) > 82
    assert "halved" not in harness.read_log("agent")
    assert "without the model" not in harness.read_log("agent")
