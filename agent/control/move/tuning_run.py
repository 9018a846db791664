"""A tuning run: several guarded moves under one ACCEPT, within its bounds, ending at the best point. No I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from beamtwin.agent.control.commands import CommandRefusedError
from beamtwin.agent.control.knob_bounds import KnobState, clip_to_interval, count_moves, get_knob_states
from beamtwin.agent.control.persistent_state import PersistentState
from beamtwin.agent.control.proposal.builder import build_proposal, make_result_entry
from beamtwin.agent.control.proposal.drafting import build_problem, draft_move
from beamtwin.agent.control.proposal_data import Proposal
from beamtwin.agent.control.requests import PublishRequest, SearchRequest, Steps
from beamtwin.agent.errors import ModelError
from beamtwin.agent.snapshot import MachineSnapshot, Measurement, Settings
from beamtwin.config.pvs import KnobResult, ProposalState
from beamtwin.config.schema import Config
from beamtwin.optimization.problem import MoveOption

from .ramp import Ramp, RampPlan, RampStopError

OBSERVATION_TIMEOUT_SECONDS = 30.0  # in addition to twice the longest averaging window


class TuningRun:
    """A run whose moves share one `ramp`, so that any ramp stop ends the run and one UNDO reverts all of it."""

    def __init__(self, config: Config, persistent_state: PersistentState, ramp: Ramp, proposal: Proposal) -> None:
        assert proposal.run
        self._config = config
        self._persistent_state = persistent_state
        self._ramp = ramp
        self._proposal = proposal
        self._authorization = proposal.run
        self._measured_points: list[Settings] = []  # setpoints with measured objectives and no guard violation
        self._results: dict[str, KnobResult] = {}
        self._guard_baselines: Mapping[str, Measurement] = {}
        self._move_count = 0
        self._is_first_move = True
        self.note = ""

    def execute_moves(self, first_plan: RampPlan) -> Steps[tuple[RampStopError | None, dict[str, KnobResult]]]:
        """Execute the run from `first_plan`. Return the stop that ended it, if any, and the result by knob."""
        self._guard_baselines = first_plan.guard_baselines
        self._measured_points = [first_plan.snapshot.setpoints]
        try:
            snapshot, end_reason = yield from self._run_optimization_loop(first_plan)
            yield from self._move_to_best_point(snapshot)
        except RampStopError as stop:
            return replace(stop, reason=f"{stop.reason} (after {self._move_count} moves of the run)"), self._results
        except (ModelError, CommandRefusedError) as error:
            reason = f"{error} (after {self._move_count} moves of the run)"
            return RampStopError(reason, ProposalState.FAILED), self._results
        self.note = f" The run ended on its best point after {self._move_count} moves: {end_reason}."
        return None, self._results

    def _run_optimization_loop(self, plan: RampPlan) -> Steps[tuple[MachineSnapshot, str]]:
        """Move, observe and search repeatedly. Return the last snapshot and the reason for ending."""
        proposal = self._proposal
        while True:
            yield from self._execute_move(plan)
            snapshot, end_reason = yield from self._wait_for_observation()
            if end_reason:
                return snapshot, end_reason
            self._measured_points.append(snapshot.setpoints)
            subject = f"Move {self._move_count} of run {proposal.id}"
            entry = make_result_entry(self._config, proposal, snapshot.calibration.observed_outputs, subject)
            yield PublishRequest(entry.text, completed_moves=self._move_count)
            yield from self._persistent_state.log_entry(entry)
            draft = yield from draft_move(self._config, self._persistent_state, snapshot, self._authorization)
            if not draft.options:
                return snapshot, f"no further improvement is expected ({draft.note.removesuffix('.')})"
            next_settings = {**snapshot.setpoints, **draft.options[0].settings}
            if not (yield from self._can_return(snapshot, next_settings)):
                return snapshot, "its move limit is reached"
            proposal = yield from build_proposal(self._config, self._persistent_state, draft, proposal.id)
            snapshot = yield from self._poll_machine()
            plan = self._plan_move(snapshot, draft.options[0].settings)

    def _wait_for_observation(self) -> Steps[tuple[MachineSnapshot, str | None]]:
        """Poll until the calibration includes the current settings. Return the snapshot and any reason for failure."""
        windows = [measured.window for spec in self._config.outputs.values() if (measured := spec.measured)]
        snapshot = yield from self._poll_machine()
        deadline = snapshot.time + OBSERVATION_TIMEOUT_SECONDS + 2 * max(windows, default=0.0)
        while missing_outputs := self._config.objectives.keys() - snapshot.calibration.observed_outputs.keys():
            if snapshot.calibration.no_beam_reason and not snapshot.calibration.is_pending:
                return snapshot, snapshot.calibration.no_beam_reason
            if fault := snapshot.calibration.diagnostic_fault:
                return snapshot, fault
            if snapshot.time > deadline:
                return snapshot, f"no new reading of {', '.join(sorted(missing_outputs))} came"
            snapshot = yield from self._poll_machine()
        return snapshot, None

    def _can_return(self, snapshot: MachineSnapshot, settings: Settings) -> Steps[bool]:
        """Return whether, after a move to `settings`, enough moves would remain to return to the best point."""
        knobs = get_knob_states(self._config, replace(snapshot, setpoints=settings))
        remaining_moves = self._authorization.max_moves - self._move_count - 1
        if all(_count_moves_to(knobs, point) <= remaining_moves for point in self._measured_points):
            return True
        best_point = yield from self._find_best_point(snapshot)
        return _count_moves_to(knobs, best_point) <= remaining_moves

    def _find_best_point(self, snapshot: MachineSnapshot) -> Steps[Settings]:
        """Return the best safely reachable measured point, ranked by the calibration to average out reading noise."""
        knobs = get_knob_states(self._config, snapshot)
        remaining_moves = self._authorization.max_moves - self._move_count
        candidates = [
            {name: knobs[name].unwrap_setpoint(point[name]) for name in self._authorization.target_bounds}
            for point in self._measured_points
            if _count_moves_to(knobs, point) <= remaining_moves
        ]
        bounds = {name: knobs[name].hard_bounds for name in self._authorization.target_bounds}
        problem = replace(build_problem(self._config, self._persistent_state, snapshot, bounds), candidates=candidates)
        options: Sequence[MoveOption] = (yield SearchRequest(problem)) if candidates else []
        if not options or options[0].settings not in candidates:
            raise RampStopError("no safe path leads back to a measured point", ProposalState.FAILED)
        return options[0].settings

    def _move_to_best_point(self, snapshot: MachineSnapshot) -> Steps[None]:
        best_point = yield from self._find_best_point(snapshot)
        snapshot = yield from self._poll_machine()
        plan = self._plan_move(snapshot, best_point)
        if plan.target:
            yield from self._execute_move(plan)
            yield PublishRequest(
                f"Run {self._proposal.id} is back at its best point.", completed_moves=self._move_count
            )

    def _plan_move(self, snapshot: MachineSnapshot, settings: Settings) -> RampPlan:
        knobs = get_knob_states(self._config, snapshot)
        positions = {
            name: clip_to_interval(knobs[name].unwrap_setpoint(value), knobs[name].hard_bounds)
            for name, value in settings.items()
        }
        target = {name: position for name, position in positions.items() if position != knobs[name].setpoint}
        # Only tighten the baselines, so that an initially violated guard cannot worsen move by move.
        self._guard_baselines = {
            name: min(
                baseline,
                snapshot.measured[name],
                key=lambda measurement: self._config.constraints[name].compute_violation(measurement.value),
            )
            for name, baseline in self._guard_baselines.items()
        }
        return RampPlan(snapshot, knobs, target, self._config.all_inputs, self._guard_baselines)

    def _execute_move(self, plan: RampPlan) -> Steps[None]:
        self._is_first_move = self._move_count == 0
        self._move_count += count_moves(plan.knobs, plan.target)
        self._merge_results(*(yield from self._ramp.execute_plan(plan)))

    def _poll_machine(self) -> Steps[MachineSnapshot]:
        """Poll the machine. A guard violation between two moves is attributed to the preceding move."""
        try:
            return (yield from self._ramp.poll_machine())
        except RampStopError as stop:
            if stop.is_guard_violation:
                self._merge_results(*(yield from self._ramp.finish_move(stop)))
            raise

    def _merge_results(self, stop: RampStopError | None, results: Mapping[str, KnobResult]) -> None:
        """Merge one move's `results` into the run's, and raise `stop` if it is set."""
        for name, result in results.items():
            if result == KnobResult.RETURNED and not self._is_first_move:  # only to the start of this move
                result = KnobResult.STOPPED
            if result != KnobResult.UNCHANGED or name not in self._results:
                self._results[name] = result
        if stop:
            raise stop


def _count_moves_to(knobs: Mapping[str, KnobState], settings: Settings) -> int:
    return count_moves(knobs, {name: knobs[name].unwrap_setpoint(value) for name, value in settings.items()})
