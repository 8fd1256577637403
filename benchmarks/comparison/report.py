"""One engine's figures in a JSON file, and the comparison of two such files."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.comparison.workloads import TOP_TOKENS


@dataclass
class Figures:
    engine: str
    seconds: dict[str, float] = field(default_factory=dict)
    logprobs: list[dict] = field(default_factory=list)  # for each prompt, by token id

    @classmethod
    def read(cls, path: Path) -> "Figures":
        return cls(**json.loads(path.read_text()))

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))


def speedups(ours: Figures, theirs: Figures) -> dict[str, float]:
    """Their time over ours, for each workload that both ran."""
    return {name: theirs.seconds[name] / seconds for name, seconds in ours.seconds.items() if name in theirs.seconds}


def table(ours: Figures, theirs: Figures) -> str:
    lines = [f"| Seconds | {ours.engine} | {theirs.engine} | Ratio |", "| --- | --- | --- | --- |"]
    for name, speedup in speedups(ours, theirs).items():
        lines.append(f"| {name} | {ours.seconds[name]:.4g} | {theirs.seconds[name]:.4g} | {speedup:.2f} |")
    return "\n".join(lines)


def agreement(ours: Figures, theirs: Figures) -> str:
    gaps = []
    for our_top, their_top in zip(ours.logprobs, theirs.logprobs, strict=True):
        gaps += [abs(our_top[token] - their_top[token]) for token in our_top.keys() & their_top.keys()]
    if not gaps:
        return f"They share none of their top {TOP_TOKENS} tokens."
    shared = len(gaps) / (TOP_TOKENS * len(ours.logprobs))
    return (
        f"They share {shared:.0%} of their top {TOP_TOKENS} tokens, "
        f"whose log-probabilities differ by {statistics.mean(gaps):.3f} on average."
    )


def chart(ratios: dict[str, float]) -> str:
    """An SVG with a bar for each workload, and a dashed line where the engines are equal."""
    left, top, row_height = 90, 36, 28
    unit = 440 / max(1, *ratios.values())  # the pixels of a ratio of 1
    bottom = top + row_height * len(ratios)
    size = f'width="600" height="{bottom + 24}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        f'<text x="{left}" y="20">vLLM\'s time over dist-engine\'s (longer is better)</text>',
    ]
    for row, (name, ratio) in enumerate(ratios.items()):
        y = top + row_height * row
        lines += [
            f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{left}" y="{y}" width="{ratio * unit:.0f}" height="20" fill="#3b6ea5"/>',
            f'<text x="{left + 6 + max(ratio, 1) * unit:.0f}" y="{y + 14}">{ratio:.2f}</text>',
        ]
    lines += [
        f'<path d="M{left + unit:.0f} {top - 6}V{bottom}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{left + unit:.0f}" y="{bottom + 16}" text-anchor="middle">equal</text>',
        "</svg>\n",
    ]
    return "\n".join(lines)
