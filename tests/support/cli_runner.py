"""Run `beamtwin` commands in the test's own process, which is faster than the `run_cli` fixture."""

from typer.testing import CliRunner

from beamtwin.cli.main import app


def invoke_cli(*arguments):
    """Run a command, assert that it succeeds, and return its standard output. A `BeamtwinError` propagates."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
