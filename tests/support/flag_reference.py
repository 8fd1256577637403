"""Writes docs/flags.md from the parsers: python -m tests.support.flag_reference > docs/flags.md"""

import argparse
from itertools import groupby

from dist_engine.cli.main import COMMANDS, parser_for
from dist_engine.config import vllm
from dist_engine.config.options import flag

HEAD = """# Flags

<!-- Written by `python -m tests.support.flag_reference > docs/flags.md`. -->

Dashes and underscores are the same, and a switch also has a `--no-` form. `--a.b 1` means `--a '{"b": 1}'`.
`--config FILE` reads the same names from YAML. `LLM` takes the model, layout, cache and execution flags as keyword
arguments. `check` takes all of `serve`'s flags, and `generate` all but those for HTTP and logging.

Exit status 2 is a refusal of the usage, the configuration or the backend. Status 1 is a failure while running.
"""


def table(heading, header, rows):
    lines = [f"| {left} | {right} |" for left, right in [header, ("---", "---"), *rows]]
    return "\n".join([f"\n{heading}\n", *lines, ""]) if rows else ""


def rows_of(parser, actions):
    for action in actions:
        if action.option_strings and action.help != argparse.SUPPRESS and action.dest != "help":
            names = ", ".join(f"`{name}`" for name in action.option_strings if not name.startswith("--no-"))
            choices = action.choices or (action.metavar[1:-1].split(",") if str(action.metavar).startswith("{") else ())
            meaning = parser._get_formatter()._expand_help(action) if action.help else ""
            meaning += f" One of: {', '.join(f'`{each}`' for each in choices)}." * bool(choices)
            yield names, meaning.strip().replace("<", "&lt;")


def grouped(reasons):
    return [(", ".join(f"`{flag(x)}`" for x in names), why) for why, names in groupby(reasons, reasons.get)]


def flag_reference():
    serve, header = parser_for("serve"), ("Flag", "Meaning")
    text = HEAD + "\n## serve\n"
    for group in serve._action_groups:
        title = "General" if group.title == "options" else group.title
        text += table(f"### {title}", header, list(rows_of(serve, group._group_actions)))
    common = set(rows_of(serve, serve._actions))
    for command, parser in ((each, parser_for(each)) for each in COMMANDS if each != "serve"):
        text += table(f"## {command}", header, [row for row in rows_of(parser, parser._actions) if row not in common])
    text += table(
        "## vLLM flags that change nothing",
        ("Accepted with one log line", "Why"),
        grouped(vllm.IDLE_SWITCHES | vllm.IDLE_FLAGS),
    )
    limited = [
        (f"`{flag(name)}` other than {' or '.join(values)}", hint) for name, (values, hint) in vllm.LIMITED.items()
    ]
    return text + table("## vLLM flags that are refused", ("Flag", "Instead"), limited + grouped(vllm.LACKING))


if __name__ == "__main__":
    print(flag_reference(), end="")
