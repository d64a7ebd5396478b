"""`python -m jax_attn`."""

import argparse
from collections.abc import Sequence

from jax_attn._cli import check
from jax_attn._cli.bench import command as bench


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jax_attn")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in (("check", check), ("bench", bench)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    return options.run(options)
