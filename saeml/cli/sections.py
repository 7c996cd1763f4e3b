"""A click group whose help lists its commands by task."""

import inspect
from collections.abc import Mapping
from typing import Any

import click


class SectionedGroup(click.Group):
    """`sections` maps each heading to its space-separated command names, in display order."""

    def __init__(self, *args: Any, sections: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sections = sections

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        """Unlike click, wrap a long summary instead of truncating it."""
        name_width = max(map(len, self.commands))
        for heading, names in self.sections.items():
            rows = [
                (name.ljust(name_width), inspect.cleandoc(command.help or "").partition("\n\n")[0])
                for name in names.split()
                if (command := self.commands.get(name))
            ]
            with formatter.section(heading):
                formatter.write_dl(rows)
