"""The `check` command."""

from typing import Annotated

import typer

from beamtwin.config.errors import BeamtwinError

from .arguments import ConfigArgument

SecondsOption = Annotated[
    float, typer.Option(min=0.5, max=600, metavar="S", help="The time for which the signals are watched.")
]


def check_setup(config: ConfigArgument, seconds: SecondsOption = 6.0) -> None:
    """Validate the config and the model, watch every PV, and report problems. Writes nothing."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config)

    import asyncio

    from beamtwin.agent.check.models import ModelCheck
    from beamtwin.agent.check.pvs import check_pvs
    from beamtwin.agent.check.result import CheckResult
    from beamtwin.agent.startup import require_input_sources, resolve_operators

    def validate_config() -> str:
        require_input_sources(machine_config)
        resolve_operators(machine_config)
        input_count = len(machine_config.all_inputs)
        return f"{machine_config.file}: {input_count} inputs, of which {len(machine_config.knobs)} may be tuned"

    try:
        findings = [CheckResult("ok", validate_config())]
    except BeamtwinError as error:
        findings = [CheckResult("problem", str(error))]
    model_check = ModelCheck(machine_config)
    findings += model_check.results
    if not machine_config.safety.operators:
        findings.append(CheckResult("ok", "no operators: the agent will only advise"))
    pv_findings, values, context = asyncio.run(check_pvs(machine_config, seconds))
    findings += pv_findings
    findings += model_check.check_present_values(values, context)
    for level, text in findings:
        print(f"{level:8} {text}".rstrip())
    if problem_count := sum(finding.level == "problem" for finding in findings):
        print(f"{problem_count} to fix. For a disconnected PV, check its name and EPICS_CA_ADDR_LIST.")
        raise typer.Exit(1)
