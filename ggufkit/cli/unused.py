"""Refusing what was typed, but would be passed over."""

import click
from click.core import ParameterSource

from ggufkit.errors import UsageError


def refuse_repeats(command: click.Command, words: list[str]) -> None:
    """click would keep the last value of an option that takes one."""
    valued = [p for p in command.params if isinstance(p, click.Option) and not p.is_flag]
    collecting = [
        click.Option([*option.opts, str(option.name)], multiple=True) for option in valued
    ]
    lenient = click.Command(None, params=list(collecting), add_help_option=False)
    context = click.Context(lenient, ignore_unknown_options=True, resilient_parsing=True)
    values, _, _ = lenient.make_parser(context).parse_args(list(words))
    for option in valued:
        given = list(dict.fromkeys(values.get(str(option.name), ())))
        if len(given) > 1 and not option.multiple:
            flag = option.opts[-1]
            raise UsageError(f"{flag} takes one value, and got {' and '.join(given)}. Give it once")


def refuse_beside(flag: str, *allowed: str) -> None:
    """`flag` makes the command do another job, which has no use for its other parameters."""
    context = click.get_current_context()
    for parameter in context.command.params:
        typed = context.get_parameter_source(str(parameter.name)) is ParameterSource.COMMANDLINE
        name = parameter.opts[-1] if isinstance(parameter, click.Option) else "MODEL"
        if typed and name not in (flag, "--debug", *allowed):
            raise UsageError(f"{name} has no effect beside {flag}. Leave one of them out")
