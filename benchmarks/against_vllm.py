"""The same workloads on dist-engine and on vLLM. docs/performance.md has the commands."""

import argparse
import json
import os
import pkgutil
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import serving

CONTEXT = 32768


@dataclass(frozen=True)
class Load:
    requests: int
    inputs: range
    outputs: range
    temperature: float = 0.0
    repeats: int = 3


def exactly(length: int) -> range:
    return range(length, length + 1)


LOADS = {
    "single": Load(1, exactly(128), exactly(256)),
    "batch32": Load(32, exactly(128), exactly(256)),
    "mixed": Load(256, range(100, 1025), range(100, 1025), 0.6, repeats=1),
    "prefill": Load(8, exactly(8192), exactly(1)),
    "long": Load(4, exactly(30000), exactly(512), repeats=1),
}


def random_ids(rng: random.Random, length: int) -> list[int]:
    return [rng.randrange(40000) for _ in range(length)]


def make_model(arguments: argparse.Namespace) -> None:
    """Random weights in a published model's shape, beside its tokenizer."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(arguments.name)
    config.num_hidden_layers = arguments.layers or config.num_hidden_layers
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(arguments.folder)
    transformers.AutoTokenizer.from_pretrained(arguments.name).save_pretrained(arguments.folder)


def offline(arguments: argparse.Namespace) -> dict[str, Any]:
    began, rng = time.perf_counter(), random.Random(0)
    llm_type, params_type = (pkgutil.resolve_name(f"{arguments.engine}:{name}") for name in ("LLM", "SamplingParams"))
    llm = llm_type(arguments.folder, **{"skip_tokenizer_init": True, "max_model_len": CONTEXT} | arguments.options)

    def timed(load: Load, logprobs: int | None = None) -> tuple[float, list[Any]]:
        prompts = [{"prompt_token_ids": random_ids(rng, rng.choice(load.inputs))} for _ in range(load.requests)]
        shared = {"temperature": load.temperature, "ignore_eos": True, "logprobs": logprobs}
        params = [params_type(max_tokens=rng.choice(load.outputs), **shared) for _ in prompts]
        started = time.perf_counter()
        results = llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - started, results

    timed(Load(1, exactly(8), exactly(1)))
    figures: dict[str, Any] = {"startup": time.perf_counter() - began}
    tables = (each.outputs[0].logprobs[0] for each in timed(Load(16, range(20, 601), exactly(2)), logprobs=20)[1])
    figures["top"] = [{token: entry.logprob for token, entry in table.items()} for table in tables]
    for name in arguments.only:
        figures[name] = statistics.median(timed(LOADS[name])[0] for _ in range(LOADS[name].repeats))
    return figures


def online(arguments: argparse.Namespace) -> dict[str, Any]:
    from dist_engine.cli.load import Workload, measure

    rng, flags = random.Random(0), [f"--{name}={value}" for name, value in arguments.options.items()]
    command = [arguments.engine.replace("_", "-"), "serve", arguments.folder, f"--max-model-len={CONTEXT}", *flags]
    with serving(command) as (url, _):
        for requests in (32, 512):  # the first round warms up
            workload = Workload(url, requests, 512, 256, max_concurrency=128)
            result = measure(workload, lambda: {"prompt": random_ids(rng, 512), "temperature": 0.6})
    if result["failed"]:
        raise SystemExit(result["first_error"])
    return {"online": result["seconds"], "first token": result["ttft_ms"]["p50"] / 1e3}


def record(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        for name in ("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ[name] = f"{empty}/{name}"
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        figures = (online if arguments.online else offline)(arguments)
    earlier = json.loads(arguments.file.read_text()) if arguments.file.exists() else {}
    arguments.file.write_text(json.dumps(earlier | figures))


def report(arguments: argparse.Namespace) -> None:
    ours, theirs = (json.loads(path.read_text()) for path in arguments.files)
    ratios = {name: theirs[name] / ours[name] for name in ours if name in theirs and name != "top"}
    for name, ratio in ratios.items():
        print(f"| {name} | {ours[name]:.3f} | {theirs[name]:.3f} | {ratio:.2f} |")
    pairs = list(zip(ours.get("top", ()), theirs.get("top", ()), strict=False))
    if gaps := [abs(value - other[token]) for own, other in pairs for token, value in own.items() if token in other]:
        print(f"Top 20: {len(gaps) / 20 / len(pairs):.0%} shared, with a mean gap of {statistics.mean(gaps):.3f}")
    if arguments.chart:
        arguments.chart.write_text(chart(ratios))


def chart(ratios: dict[str, float]) -> str:
    unit, bottom = 440 / max(*ratios.values(), 1), 36 + 28 * len(ratios)
    shapes = [f'<rect width="600" height="{bottom + 24}" fill="white"/>']
    shapes.append('<text x="90" y="20">vLLM\'s time over dist-engine\'s (longer is better)</text>')
    for row, (name, ratio) in enumerate(ratios.items()):
        top = 36 + 28 * row
        shapes.append(f'<text x="82" y="{top + 14}" text-anchor="end">{name}</text>')
        shapes.append(f'<rect x="90" y="{top}" width="{ratio * unit:.0f}" height="20" fill="#3b6ea5"/>')
        shapes.append(f'<text x="{96 + max(ratio, 1) * unit:.0f}" y="{top + 14}">{ratio:.2f}</text>')
    shapes.append(f'<path d="M{90 + unit:.0f} 30V{bottom}" stroke="#222" stroke-dasharray="3"/>')
    shapes.append(f'<text x="{90 + unit:.0f}" y="{bottom + 16}" text-anchor="middle">equal</text>')
    size = f'width="600" height="{bottom + 24}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    model, run, compare = (commands.add_parser(name) for name in ("model", "measure", "report"))
    model.add_argument("name")
    model.add_argument("folder")
    model.add_argument("--layers", type=int)
    run.add_argument("engine", choices=["dist_engine", "vllm"])
    run.add_argument("folder")
    run.add_argument("file", type=Path)
    run.add_argument("--only", nargs="*", choices=LOADS, default=list(LOADS))
    run.add_argument("--online", action="store_true", help="Measure the server instead.")
    run.add_argument("--options", type=json.loads, default={}, help="More settings, as JSON.")
    compare.add_argument("files", nargs=2, type=Path)
    compare.add_argument("--chart", type=Path)
    for command, action in ((model, make_model), (run, record), (compare, report)):
        command.set_defaults(action=action)
    arguments = parser.parse_args()
    arguments.action(arguments)


if __name__ == "__main__":
    main()
