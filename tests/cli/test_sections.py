import pytest

from saeml.cli import main


@pytest.mark.parametrize("path", [[], ["query"]])
def test_help_lists_every_command_once_with_full_summary(run_cli, path):
    group = main.commands["query"] if path else main
    output = " ".join(run_cli(*path, "--help").split())
    for name, command in group.commands.items():
        assert output.count(f" {name} {command.get_short_help_str(1000)}") == 1
    assert all(f"{heading}:" in output for heading in group.sections)
