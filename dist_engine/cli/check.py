"""`dist-engine check`: proves the attention backends for a model and a layout, on one device."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from dist_engine.cli import check_distributed
from dist_engine.cli.flags import FlagParser, add_serve_flags, given_values
from dist_engine.cli.printing import print_json, print_table
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal

if TYPE_CHECKING:
    from dist_engine.attention.checker.verdict import Verdict
    from dist_engine.preflight.check import Survey


def add_flags(parser: FlagParser) -> None:
    parser.usage = "%(prog)s MODEL [--distributed] [--json] [the flags of serve]"
    parser.add_argument(
        "--distributed",
        action="store_true",
        help="Start the real ranks on the real devices and hosts, prove and time every collective, "
        "and compare a few layers with one rank's result.",
    )
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    add_serve_flags(parser)


def run(arguments: Namespace) -> int:
    if arguments.distributed:
        return check_distributed.run(arguments)
    try:
        settings = Settings.of(given_values(arguments))
        from dist_engine.preflight.check import survey_backends

        survey = survey_backends(settings)
    except Refusal as refusal:
        if arguments.json:
            print_json({"ok": False, "backend": None, "refusal": str(refusal), "backends": []})
        raise
    if arguments.json:
        print_json(_as_data(survey))
    else:
        _print(survey)
    if survey.refusal:
        raise Refusal(survey.refusal)
    return 0


def _as_data(survey: "Survey") -> dict[str, Any]:
    config = survey.config
    backends = [
        {
            "name": name,
            "passed": not verdict.failures,
            "versions": verdict.versions,
            "proven": verdict.proven,
            "failures": [
                {"need": failure.need.what, "needed_by": failure.need.why, "seen": failure.seen}
                for failure in verdict.failures
            ],
            "errors": verdict.errors,
            "seconds": round(survey.seconds[name], 3),
        }
        for name, verdict in survey.verdicts.items()
    ]
    return {
        "ok": survey.refusal is None,
        "backend": survey.chosen,
        "refusal": survey.refusal,
        "device": survey.device,
        "dtype": config.dtype,
        "layout": {"tp": config.tp, "dcp": config.dcp, "dp": config.dp},
        "notes": survey.notes,
        "backends": backends,
    }


def _cell(verdict: "Verdict", need: str) -> str:
    """The table's entry for one backend and one requirement."""
    if any(failure.need.what == need for failure in verdict.failures):
        return "FAILS"
    if need not in verdict.proven:
        return "-"
    return f"ok, error {verdict.errors[need]:.1e}" if need in verdict.errors else "ok"


def _print(survey: "Survey") -> None:
    config = survey.config
    verdicts = list(survey.verdicts.values())
    print(f"{config.settings.model} in {config.dtype} on {survey.device}, with {config.layout}\n")
    needs = []
    for verdict in verdicts:
        needs += verdict.proven
        needs += [failure.need.what for failure in verdict.failures]
    rows = [[need, *(_cell(verdict, need) for verdict in verdicts)] for need in dict.fromkeys(needs)]
    print_table(["Requirement", *survey.verdicts], rows)
    versions = {library: version for verdict in verdicts for library, version in verdict.versions.items()}
    print("\nVersions: " + ", ".join(f"{library} {version}" for library, version in versions.items()))
    for verdict in verdicts:
        if verdict.failures:
            failure = verdict.failures[0]
            print(f"{verdict.backend} lacks {failure.need.what}: {' '.join(failure.seen.splitlines())}")
    for note in dict.fromkeys(survey.notes):
        if "was skipped" not in note:  # the lines above have said why
            print(note)
    print(f"\nThe engine would start with {survey.chosen}." if survey.chosen else "", flush=True)
