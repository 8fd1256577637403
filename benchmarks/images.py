"""Requests with images over HTTP, each image a different JPEG.

python -m benchmarks.images memory                 # the server's memory over 5,000 images, on a tiny model
python -m benchmarks.images speed QWEN3_5_FOLDER   # 128 requests at once, and one alone. Add --command "vllm serve".

`speed` takes a Qwen3.5 checkpoint with a tower and any weights, and gives it a tokenizer, a template and a processor.
"""

import argparse
import json
import shlex
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
from PIL import Image

from benchmarks.serving import serving
from tests.support.checkpoints import save_byte_tokenizer
from tests.support.images import add_processor, data_url, file_of, image_part, picture, save_vision
from tests.support.processes import COMMAND

QWEN_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
    "patch_size": 16,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def jpeg(seed: int, side: int) -> str:
    """Smooth noise, which makes a file about as large as a photograph's."""
    image = picture(side // 8, side // 8, seed).resize((side, side), Image.Resampling.BICUBIC)
    return data_url(file_of(image, "JPEG", quality=90), "image/jpeg")


def ask(client: openai.OpenAI, url: str, max_tokens: int) -> None:
    messages = [{"role": "user", "content": [image_part(url), {"type": "text", "text": "a" * 100}]}]
    reply = client.chat.completions.create(
        model="m", messages=messages, max_tokens=max_tokens, temperature=0, extra_body={"ignore_eos": True}
    )
    assert reply.usage.completion_tokens == max_tokens


def memory(folder: Path) -> None:
    """The caches are made small, so that they are full after the first thousand images."""
    save_vision(folder, "qwen3_vl")
    flags = "--served-model-name m --device cpu --mm-processor-cache-gb 0.005 --num-gpu-blocks-override 256"
    with serving([*COMMAND, "serve", str(folder), *flags.split(), "--disable-uvicorn-access-log"]) as (url, pid):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        server = psutil.Process(pid)
        for thousand in range(5):
            with ThreadPoolExecutor(8) as pool:
                list(
                    pool.map(
                        lambda seed: ask(client, jpeg(seed, 64), 1), range(thousand * 1000, thousand * 1000 + 1000)
                    )
                )
            resident = sum(process.memory_info().rss for process in (server, *server.children(recursive=True)))
            print(f"After {thousand + 1},000 images: {resident / 2**20:,.0f} MiB in all processes", flush=True)


def speed(folder: Path, checkpoint: Path, command: list[str], requests: int, side: int) -> None:
    for path in checkpoint.glob("*.safetensors*"):
        (folder / path.name).symlink_to(path.resolve())
    save_byte_tokenizer(folder)
    add_processor(folder, "qwen3_5")
    (folder / "preprocessor_config.json").write_text(json.dumps(QWEN_PROCESSOR))
    config = json.loads((checkpoint / "config.json").read_text())
    config |= {"image_token_id": 257, "vision_start_token_id": 258, "vision_end_token_id": 259}
    (folder / "config.json").write_text(json.dumps(config))
    flags = ["--served-model-name", "m", "--max-model-len", "8192", "--limit-mm-per-prompt", '{"video": 0}']
    if not any(folder.glob("*.safetensors")):
        flags += ["--load-format", "dummy"]
    with serving([*command, str(folder), *flags]) as (url, _), ThreadPoolExecutor(requests) as pool:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        for round_number, name in enumerate(("A warm-up", f"{requests} requests")):
            images = [jpeg(round_number * requests + seed, side) for seed in range(requests)]
            started = time.monotonic()
            list(pool.map(lambda image: ask(client, image, 128), images))
            print(f"{name}: {time.monotonic() - started:.2f} s", flush=True)
        alone = []
        for image in [jpeg(2 * requests + seed, side) for seed in range(5)]:
            started = time.monotonic()
            ask(client, image, 1)
            alone.append(time.monotonic() - started)
        print(f"One image's first token: {statistics.median(alone) * 1000:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "speed"])
    parser.add_argument("checkpoint", nargs="?", type=Path)
    parser.add_argument("--command", type=shlex.split, default=[*COMMAND, "serve"])
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--side", type=int, default=1024, help="of each image, in pixels")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "memory":
            memory(Path(folder))
        else:
            speed(Path(folder), arguments.checkpoint, arguments.command, arguments.requests, arguments.side)


if __name__ == "__main__":
    main()
