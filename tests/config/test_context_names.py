"""A char waveform names its context as text, and data stored under its spelling as floats keeps applying."""

import numpy as np
import pytest
import toy_machine

from beamtwin.config.context_names import format_context_term, migrate_context_name
from beamtwin.storage.observation_store import ObservationStore, StoredObservation
from beamtwin.training.data.dataset import load_training_data

OLD_NAME = "MODE = 2, ION = [72.0, 50.0, 43.0]"
NEW_NAME = "MODE = 2, ION = 'H2+'"


@pytest.mark.parametrize(
    ("elements", "expected_text"),
    [
        ([72, 50, 43, 0, 0], "'H2+'"),
        ([194, 181, 0], "'µ'"),
        ([-62, -75, 0], "'µ'"),
        ([0, 0], "''"),
        ([72, 0, 50], "'H\\x002'"),
        ([1, 2, 3], "[1.0, 2.0, 3.0]"),
        ([0, 72], "[0.0, 72.0]"),
        ([72.5, 50], "[72.5, 50.0]"),
        ([72, 306], "[72.0, 306.0]"),
        ([72, 200], "[72.0, 200.0]"),
        ([72, np.nan], "[72.0, nan]"),
    ],
)
def test_only_printable_bytes_are_text_and_old_names_migrate_to_the_same(elements, expected_text):
    value = np.array(elements, float)
    assert format_context_term("ION", value) == f"ION = {expected_text}"
    old_term = f"ION = {np.trim_zeros(value, 'b').tolist()}"
    expected_name = f"ION = {expected_text}, MODE = 'a = [1]', ION = {expected_text}"
    assert migrate_context_name(f"{old_term}, MODE = 'a = [1]', {old_term}") == expected_name
    assert migrate_context_name(expected_name) == expected_name


def test_store_returns_old_rows_under_the_new_name_until_they_are_replaced(tmp_path):
    store = ObservationStore(tmp_path)
    store.append_observations(*(StoredObservation(1.0, name, {}, {"a": 1.0}) for name in (OLD_NAME, NEW_NAME)))
    store.save_calibration(OLD_NAME, {"visits": [1]})
    assert [observation.context for observation in store.read_observations()] == [NEW_NAME] * 2
    assert store.read_calibrations() == {NEW_NAME: {"visits": [1]}}
    store.save_calibration(NEW_NAME, {"visits": []})
    assert store.read_calibrations() == {NEW_NAME: {"visits": []}}


def test_table_with_both_spellings_has_one_context(tmp_path):
    rows = "".join(f'0.1,{b},10,1,1,"{name}"\n' for b, name in enumerate((OLD_NAME, NEW_NAME)))
    (tmp_path / "rows.csv").write_text(f"a,b,source,spot,halo,context\n{rows}")
    data = load_training_data([tmp_path / "rows.csv"], toy_machine.create_config(), with_origins=True)
    assert list(data.origins["context"]) == [NEW_NAME] * 2
