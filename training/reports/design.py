"""The report of `design`: the recommended design and the Pareto front."""

from __future__ import annotations

from functools import partial

from beamtwin.config.schema import Config, Constraint
from beamtwin.surrogate.model import Model
from beamtwin.training.design.study import DesignStudy

from .metrics import OutputPredictions
from .page import (
    MISSING_TEXT,
    Report,
    ReportFigure,
    ReportSection,
    ReportTable,
    TableCell,
    format_count,
    format_list,
    format_number,
    select_applicable,
)
from .pareto_figure import MAX_PLOTTED_OBJECTIVES, plot_pareto_front
from .plotting import MAX_PLOTTED_OUTPUTS
from .sections import build_accuracy_sections, build_sensitivity_section, describe_model, format_percent


def build_design_report(config: Config, model: Model, study: DesignStudy, search_options: str) -> Report:
    """Build the report of `study`. `search_options` describes the search settings."""
    front = study.front
    outputs = list(model.manifest.outputs)
    names = list(dict.fromkeys([*config.objectives, *config.predicted_outputs]))
    plotted = names[:MAX_PLOTTED_OUTPUTS]
    omitted_objectives = list(config.objectives)[MAX_PLOTTED_OBJECTIVES:]
    omitted_outputs = names[MAX_PLOTTED_OUTPUTS:]
    omissions = {
        f"The Pareto front plot omits {format_list(omitted_objectives)}.": omitted_objectives,
        f"The other figures omit {format_list(omitted_outputs)}.": omitted_outputs,
    }
    tracked_outputs = [
        OutputPredictions.from_finite_rows(
            name,
            model.manifest.outputs[name].units,
            front.confirmed[:, outputs.index(name)],
            front.predicted[:, outputs.index(name)],
            front.sigma[:, outputs.index(name)] if model.has_sigma(name) else None,
        )
        for name in plotted
        if front.confirmed is not None
    ]
    caption = (
        "Each point is a design, in two objectives at a time. Improving one objective worsens another."
        if len(config.objectives) > 1
        else "With one objective the front is its optimum, plotted against the model's prediction."
    )
    verdict, is_good = _compute_verdict(config, study)
    return Report(
        f"Design study of {config.name}",
        verdict,
        is_good,
        _build_remarks(config, study),
        [_build_outputs_table(config, outputs, names, study)],
        describe_model(model.manifest) | {"Config": str(config.file), "Search": search_options},
        [
            ReportSection(
                "The recommended design", [_build_settings_table(config, list(model.manifest.inputs), study)]
            ),
            ReportSection("Pareto front", [ReportFigure(partial(plot_pareto_front, config, outputs, study), caption)]),
            *build_accuracy_sections(tracked_outputs, "tracked"),
            build_sensitivity_section(model, front.inputs, plotted, "the front's designs"),
        ],
        select_applicable(omissions),
    )


def _compute_verdict(config: Config, study: DesignStudy) -> tuple[str, bool]:
    if config.selection and not study.is_selected[0]:
        return "The recommended design is outside the selection.", False
    if not study.improvements:
        return "The recommended design is the best compromise between the objectives.", True
    worse_objectives = [name for name, improvement in study.improvements.items() if improvement < 0]
    if worse_objectives:
        return f"The recommended design is worse than the defaults in {format_list(worse_objectives)}.", False
    if not any(study.improvements.values()):
        return "No design was found that beats the defaults in every objective.", False
    min_improvement = format_percent(min(study.improvements.values()), ".0f")
    return f"The recommended design improves on the defaults by at least {min_improvement} in every objective.", True


def _build_remarks(config: Config, study: DesignStudy) -> list[str]:
    selected = f", {study.is_selected.sum():,} of them within the selection" if config.selection else ""
    unchecked = [name for name in config.constraints if name not in config.predicted_outputs]
    remarks = {
        f"The front has {format_count(len(study.is_selected), 'design')}{selected}.": True,
        "The tracker has simulated each of them.": study.front.confirmed is not None,
        "There is no tracker, so all values are the model's predictions.": study.front.confirmed is None,
        f"The constraints on {format_list(unchecked)} are not checked: nothing predicts them.": unchecked,
    }
    return select_applicable(remarks)


def _build_outputs_table(config: Config, outputs: list[str], names: list[str], study: DesignStudy) -> ReportTable:
    displayed = study.get_recommended_outputs(("Predicted", "Sigma", "Tracked", "At the\ndefaults"))
    improvements = study.improvements
    rows: list[list[str | TableCell]] = []
    for name in names:
        cells: list[str | TableCell] = [name, config.outputs[name].units, _format_goals(config, name)]
        for title, row in displayed.items():
            cells.append(format_number(row[outputs.index(name)], ".2g" if title == "Sigma" else ".4g"))
        if improvements:
            cells.append(TableCell(format_percent(improvements.get(name), ".0f"), improvements.get(name, 0) < 0))
        rows.append(cells)
    headers = ["Output", "Units", "Aim", *displayed]
    caption = "The recommended design's outputs."
    if improvements:
        headers.append("Gain")
        caption += " Gain is the improvement as a fraction of the distance from the defaults' value to the ideal."
    return ReportTable(headers, rows, caption, label_column_count=3)


def _format_goals(config: Config, name: str) -> str:
    def format_bounds(limits: Constraint) -> str:
        signed_bounds = (("≥", limits.min), ("≤", limits.max))
        return " and ".join(f"{sign} {bound:g}" for sign, bound in signed_bounds if bound is not None)

    goals = []
    if objective := config.objectives.get(name):
        goals.append(objective.goal if objective.target is None else f"target {objective.target:g}")
    for verb, limits in (("keep", config.constraints), ("select", config.selection)):
        if name in limits:
            goals.append(f"{verb} {format_bounds(limits[name])}")
    return ", ".join(goals) or MISSING_TEXT


def _build_settings_table(config: Config, inputs: list[str], study: DesignStudy) -> ReportTable:
    rows = []
    for name, spec in config.inputs.items():
        column = study.front.inputs[:, inputs.index(name)]
        is_varied = name in (config.knobs or config.inputs)
        low, high = spec.tune.limits if spec.tune else spec.range
        range_cells = [
            f"{format_number(column.min(), '.4g')} to {format_number(column.max(), '.4g')}",
            f"{low:g} to {high:g}",
        ]
        values = [format_number(column[0], ".6g"), format_number(spec.default, ".6g")]
        rows.append(
            [name, spec.description, spec.units, *values, *(range_cells if is_varied else ["held", MISSING_TEXT])]
        )
    return ReportTable(
        ["Input", "", "Units", "Recommended", "Default", "Across the front", "Allowed"], rows, label_column_count=3
    )
