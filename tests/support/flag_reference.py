"""Writes docs/flags.md from the parsers: python -m tests.support.flag_reference > docs/flags.md"""

import argparse
from collections import Counter
from itertools import groupby
from pathlib import Path

from dist_engine.cli.main import COMMANDS, parser_for
from dist_engine.config import vllm
from dist_engine.config.options import flag

# For each flag of `vllm serve`: how many values it takes, and then its names.
VLLM_FLAGS = [line.split() for line in (Path(__file__).parents[1] / "cli/vllm_flags.txt").read_text().splitlines()[2:]]
HEAD = """# Flags

<!-- Written by `python -m tests.support.flag_reference > docs/flags.md`. -->

Dashes and underscores are the same, and a switch also has a `--no-` form. `--a.b 1` means `--a '{"b": 1}'`, and
`--a.b+ x,y` gives `b` a list. `LLM` takes the model, layout, cache and execution flags as keyword arguments. `check`
and `plan` take all of `serve`'s flags, and `generate` all but those for HTTP and logging.

Exit status 2 is a refusal of the usage, the configuration or the backend. One refusal lists what is wrong with the
model and with every flag, the model first. Status 1 is a failure while running.

## The config file

`--config FILE` reads the same names from YAML. The command line wins over it.

| In the file | Means |
| --- | --- |
| `api-key: 0123456`, `served-model-name: 3.10` | That text, as on the command line |
| `enforce-eager: true` | A switch. It also takes `false`, `yes`, `no`, `on`, `off`, `1` and `0`. |
| `served-model-name: [a, b]` | Several values |
| `hf-overrides: {rope_theta: 1e6}`, `hf-overrides.rope_theta: 1e6` | JSON. Quotes keep a value text. |
| `revision: null`, `revision:` | Not set. An empty switch is refused. |
| The same flag twice, with different values | Refused |

An empty API key is no key: it never switches off one from the file, the command line or `VLLM_API_KEY`.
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


def spelled(name):
    return ", ".join(f"`{each}`" for each in filter(None, (flag(name), vllm.SHORT.get(name))))


def foreign(ignored):
    chosen = [name for name, each in vllm.FOREIGN.items() if each.ignored == ignored]
    for (text, unless), names in groupby(chosen, lambda name: (vllm.FOREIGN[name].text, vllm.FOREIGN[name].unless)):
        exception = f" (but {' or '.join(f'`{value}`' for value in unless)} is accepted)" if unless else ""
        yield ", ".join(map(spelled, names)) + exception, text


def vllm_flag_counts():
    """The sentence that says what becomes of vLLM's flags."""
    foreign = [vllm.FOREIGN.get(long.removeprefix("--").replace("-", "_")) for _, long, *_ in VLLM_FLAGS]
    counts = Counter("work" if entry is None else "ignored" if entry.ignored else "refused" for entry in foreign)
    return (
        f"Of the {len(VLLM_FLAGS)} `serve` flags of vLLM 0.35, {counts['work']} work, "
        f"{counts['ignored']} are accepted and do nothing, and {counts['refused']} are refused by name."
    )


def flag_reference():
    serve, header = parser_for("serve"), ("Flag", "Meaning")
    text = HEAD + "\n## serve\n"
    for group in serve._action_groups:
        title = "General" if group.title == "options" else group.title
        text += table(f"### {title}", header, list(rows_of(serve, group._group_actions)))
    common = set(rows_of(serve, serve._actions))
    for command, parser in ((each, parser_for(each)) for each in COMMANDS if each != "serve"):
        text += table(f"## {command}", header, [row for row in rows_of(parser, parser._actions) if row not in common])
    renamed = [(spelled(name), f"`{flag(ours)}`") for name, ours in vllm.ALIASES.items()]
    for name, keys in vllm.NESTED.items():
        renamed += [(f"`{flag(name)}.{key}`", f"`{flag(ours)}`") for key, ours in keys.items()]
    text += f"\n## vLLM's flags\n\n{vllm_flag_counts()}\nThe tables below also hold some from other releases.\n"
    text += table("### Flags with another name", ("Flag", "Is read as"), renamed)
    text += table("### Flags that change nothing", ("Accepted with one log line", "Why"), list(foreign(True)))
    turned_off = [(f"`{flag(f'no_{name}')}`", hint) for name, hint in vllm.CANNOT_BE_OFF.items()]
    return text + table("### Flags that are refused", ("Flag", "Instead"), [*foreign(False), *turned_off])


if __name__ == "__main__":
    print(flag_reference(), end="")
