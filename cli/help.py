"""A subcommand's --help, as plain text, since typer's boxes cut long flags short at 80 columns."""

from typing import Any

from typer.core import TyperCommand

from .subcommands import SUBCOMMANDS

Sections = dict[str, list[tuple[str, str]]]
_ARGUMENTS, _MAIN = "Arguments", "Main options"


class GroupedHelp(TyperCommand):
    """A typer command whose help lists its options under headings."""

    def sections(self, ctx: Any, main: tuple[str, ...] = ()) -> Sections:
        """Each heading's options and their help. Those named in `main` come first, on their own."""
        sections: Sections = {_ARGUMENTS: [], _MAIN: []}
        places = {name: place for place, name in enumerate(main)}
        # click 8.5 drops the help that typer gives an argument.
        arguments = dict(SUBCOMMANDS[self.name or ""].arguments)
        each: Any
        for each in sorted(self.get_params(ctx), key=lambda x: places.get(x.name or "", len(main))):
            if each.param_type_name == "argument":
                sections[_ARGUMENTS].append((each.name.upper(), arguments[each.name]))
            elif record := each.get_help_record(ctx):
                own = getattr(each, "rich_help_panel", None) or "Other"
                sections.setdefault(_MAIN if each.name in main else own, []).append(record)
        return {title: records for title, records in sections.items() if records}

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the help. With `-h` among the command's words in `ctx.obj`, it fits on a screen."""
        sections = self.sections(ctx, SUBCOMMANDS[self.name or ""].main_options)
        is_brief = "-h" in ctx.obj
        for title, records in sections.items():
            if not is_brief or title in (_ARGUMENTS, _MAIN):
                with formatter.section(title):
                    formatter.write_dl(records, col_max=24)
        if is_brief:
            formatter.write_paragraph()
            formatter.write_text(f"`lmkit {self.name} --help` lists all the options.")
