"""A move's result calls only readings measured."""

from dataclasses import replace

import pytest
import toy_machine
from fake_executor import FakeExecutor
from format_samples import invoke_cli

from beamtwin.agent.snapshot import CalibrationState, Measurement
from beamtwin.storage.journal import Journal
from beamtwin.storage.journal_entry import EntryKind, JournalEntry


@pytest.mark.parametrize(
    ("reading", "expected_text", "expected_start"),
    [
        (Measurement(2.5), "measured spot 2.5 -> 1.5, a gain of 1.", 2.5),
        (Measurement(2.5, is_settled=False), "measured spot 1.5 (expected 1; no reading before the move).", None),
        (None, "measured spot 1.5 (expected 1; no reading before the move).", None),
    ],
)
def test_result_without_observed_start_uses_reading_and_never_prediction(reading, expected_text, expected_start):
    executor = FakeExecutor(toy_machine.create_config(), toy_machine.START_SETTINGS)
    take_snapshot = executor.take_snapshot

    def take_snapshot_with_reading():
        snapshot = take_snapshot()
        return replace(snapshot, objective_readings={"spot": reading}) if reading else snapshot

    executor.take_snapshot = take_snapshot_with_reading
    executor.run_command("ACCEPT", executor.propose())
    executor.start_task(executor.core.handle_observation(CalibrationState(observed_outputs={"spot": 1.5})))
    executor.run_tasks()
    result = executor.journal[-1]
    assert result.text == executor.message == f"Proposal 1 was applied, and {expected_text}"
    assert result.details["start"].get("spot") == expected_start
    assert ("spot" in result.details["gains"]) == (expected_start is not None)


@pytest.mark.parametrize(
    ("prediction", "start", "improvement", "expected_text"),
    [
        (65.84321, 65.84321, 29.49679, "spot 95.34 (its start, 65.84, was predicted), an unverified gain of 29.5"),
        (65.84321, 78.8, 16.54, "spot 78.8 -> 95.34, a gain of 16.5"),
        (100.0, 101.25, -5.91, "spot 95.34 (its start, 101.2, was possibly predicted)"),
        (65.84321, 78.8, 5.0, "spot 95.34 (its start, 78.8, was possibly predicted)"),  # across a target
    ],
)
def test_history_labels_predicted_start_in_old_result(tmp_path, prediction, start, improvement, expected_text):
    config_path = toy_machine.write_config(tmp_path, "model")
    text = f"Proposal 1 was applied, and measured spot {start:.4g} -> 95.34, a gain of {improvement:.3g}."
    journal = Journal(tmp_path)
    journal.append(JournalEntry(EntryKind.PROPOSAL, "Proposal 1.", 1, {"present": {"spot": prediction}}))
    journal.append(
        JournalEntry(EntryKind.RESULT, text, 1, {"measured": {"spot": 95.34}, "gains": {"spot": improvement}})
    )
    journal.close()
    for output_format in ("lines", "csv", "json"):
        assert expected_text in invoke_cli("history", config_path, "--state", tmp_path, "--format", output_format)
