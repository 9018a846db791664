"""The documentation is consistent with the code."""

import re
import runpy
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from beamtwin.cli.main import app
from beamtwin.config.pv_documentation import PV_DOCUMENTATION
from beamtwin.config.pvs import ProposalState, TrustState

PROJECT_ROOT = Path(__file__).parents[2]
DOCS_DIRECTORY = PROJECT_ROOT / "docs"
PAGES = [PROJECT_ROOT / "README.md", PROJECT_ROOT / "CHANGELOG.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
CODE_FENCE_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
generate = SimpleNamespace(**runpy.run_path(str(DOCS_DIRECTORY / "generate.py")))
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page, language):
    """Return the fenced code blocks in `language` on `page`."""
    return [
        block for block_language, block in CODE_FENCE_PATTERN.findall(page.read_text()) if block_language == language
    ]


def read_prose(page):
    """Return the text of `page` without its fenced code blocks."""
    return CODE_FENCE_PATTERN.sub("", page.read_text())


def parse_shell_commands(page):
    """Yield the tokens of each command in the `sh` blocks of `page`, without variable assignments or redirections."""
    for line in "".join(find_code_blocks(page, "sh")).replace("\\\n", " ").splitlines():
        for command in line.split("&&"):
            tokens = shlex.split(re.sub(r"^(\s*[A-Z_]+=\S*)+| [&>].*", "", command), comments=True)
            if tokens:
                yield tokens


def parse_inline_code(page):
    """Return the tokens of each inline code span on `page`."""
    return [span.split() for span in re.findall(r"`([^`\n]+)`", read_prose(page))]


def collect_anchors(page):
    """Return the link anchors of the headings on `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.name)
def test_reference_pages_are_up_to_date(page):
    text = page.read_text()
    assert text == generate.regenerate_tables(text), f"{page.name} is out of date: run python docs/generate.py"


def test_every_pv_and_state_is_documented():
    documented = re.findall(r"^\| `(\S+)`", (DOCS_DIRECTORY / "reference/pvs.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(generate.get_served_pvs()), "config/pv_documentation.py must list each PV"
    assert len(documented) == sum(map(len, PV_DOCUMENTATION.values()))
    for states, page in ((ProposalState, "how-to/operate.md"), (TrustState, "explanations/calibration.md")):
        assert all(f"`{state}`" in (DOCS_DIRECTORY / page).read_text() for state in states)


def test_every_config_key_is_documented():
    page = (DOCS_DIRECTORY / "reference/config.md").read_text()
    documented = {*re.findall(r"^\| `(\w+)`", page, re.MULTILINE), *generate.INTERNAL_KEYS}
    for section in generate.iter_sections():
        if section.__module__.startswith("beamtwin.config."):
            assert section.model_fields.keys() <= documented, section
            assert f"<!-- keys {section.__name__} -->" in page


def test_readme_links_to_every_page():
    readme = (PROJECT_ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(PROJECT_ROOT)})" not in readme] == []


def test_ci_runs_every_readme_command():
    """The scripts in .ci/ must contain each command. tests/system/test_custom_machine.py runs the tutorial."""
    scripts = "".join(path.read_text() for path in (PROJECT_ROOT / ".ci").iterdir() if path.is_file())
    commands = [line.partition("#")[0].strip() for line in "".join(find_code_blocks(PAGES[0], "sh")).splitlines()]
    assert commands
    for command in commands:
        assert re.search(rf'^{re.escape(command)}$|"{re.escape(command)}"', scripts, re.MULTILINE), command


@parametrize_pages
def test_links_files_and_make_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", read_prose(page)):
        linked_path = page.parent / target if target else page
        assert linked_path.exists(), target
        assert not anchor or anchor in collect_anchors(linked_path), f"{target}#{anchor}"
    for name in re.findall(r"[` ](\w+/[\w/]+\.py)\b", page.read_text()):
        assert (PROJECT_ROOT / name).exists(), name
    for program, *tokens in (*parse_shell_commands(page), *parse_inline_code(page)):
        if program == "make" and tokens:
            assert f"\n{tokens[0]}:" in (PROJECT_ROOT / "Makefile").read_text(), tokens


def find_shell_invocations(page):
    """Return the arguments of each `beamtwin` command in the `sh` blocks of `page`."""
    return [
        arguments
        for program, *arguments in parse_shell_commands(page)
        if Path(program).name == "beamtwin" and arguments != ["--help"]
    ]


def find_inline_invocations(page):
    """Yield the arguments of each inline command on `page`. It may omit the program name and required arguments."""
    for tokens in parse_inline_code(page):
        if tokens[0] == "beamtwin" and len(tokens) > 1 and tokens[1] not in ("--help", "COMMAND"):
            yield tokens[1:]
        elif tokens[0] in COMMANDS and len(tokens) > 1:
            yield tokens


def parametrize_matches(argument_name, find_matches):
    """Run a test once for each page on which `find_matches` finds any. Fail if no page has a match."""
    cases = [pytest.param(matches, id=page.name) for page in PAGES if (matches := list(find_matches(page)))]
    assert cases, f"the manual has no {argument_name}"
    return pytest.mark.parametrize(argument_name, cases)


@parametrize_matches("invocations", find_shell_invocations)
def test_documented_command_lines_parse(invocations):
    for name, *arguments in invocations:
        COMMANDS[name].make_context(name, arguments)  # parses the arguments without running the command


@parametrize_matches("invocations", find_inline_invocations)
def test_inline_commands_have_valid_options(invocations):
    for name, *arguments in invocations:
        parameters = COMMANDS[name].params
        valid_options = {option for parameter in parameters for option in (*parameter.opts, *parameter.secondary_opts)}
        assert {*re.findall(r"--[\w-]+", " ".join(arguments))} <= valid_options, name


@parametrize_matches("examples", lambda page: find_code_blocks(page, "python"))
def test_python_examples_run(examples):
    for example in examples:
        exec(example, {})
