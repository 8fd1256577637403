"""The scheduler with images and no model. A stand-in for the ranks checks where each image's tokens go."""

import os
import random
from collections import deque
from types import SimpleNamespace

import pytest

from dist_engine.config.vision import VisionSpec
from dist_engine.protocol import Image, NewRequest, Prompt, Sampling
from dist_engine.scheduler.images import ImageScheduler
from dist_engine.scheduler.policy import ChunkLimit
from dist_engine.scheduler.scheduler import Scheduler
from tests.support.stand_in_worker import STOP, Worker, alone, layout_of

IMAGE_TOKEN = 7
# Each cache group's window, and the block sizes. One more of those is a recurrent state's.
LAYOUTS = [([None], [1]), ([None, 5], [1, 5]), ([None], [1, 6])]


def prompt_of(*pieces):
    """A piece is a list of text's tokens, or an image's name and the lengths of its runs."""
    tokens, images = [], []
    for piece in pieces:
        if isinstance(piece, list):
            tokens += piece
            continue
        name, *lengths = piece
        runs = []
        for length in lengths:
            runs.append((len(tokens) + 1, len(tokens) + 1 + length))
            tokens += [2] + [IMAGE_TOKEN] * length
        images.append(Image(name.encode(), runs, (), (1, sum(lengths)), (), (), pixels=b"pixels"))
    prompt = Prompt.of(tokens)
    prompt.images = images
    return prompt


def image_scheduler(max_tokens, token_budget, bidirectional="none"):
    vision = SimpleNamespace(max_tokens=max_tokens, bidirectional=bidirectional)
    capacity = VisionSpec.cache_tokens(vision, token_budget)
    vision.cache_tokens = lambda _: capacity
    return ImageScheduler(vision, token_budget), capacity


def image_tokens_of(images):
    """Return each image token's key and its index in the image, by its place in the prompt."""
    found = {}
    for image in images:
        places = [place for run in image.runs for place in range(*run)]
        found |= {place: (image.key, index) for index, place in enumerate(places)}
    return found


def with_images_spelled(tokens, images):
    """Give each image tokens of its own, so that the worker tells whose keys a cached block holds."""
    found = image_tokens_of(images)
    return [100 + found[place][0][0] if place in found else token for place, token in enumerate(tokens)]


class WorkerWithImages(Worker):
    def __init__(self, layout, slabs, capacity, keeps_runs_whole):
        super().__init__(layout, slabs)
        self.capacity = capacity
        self.keeps_runs_whole = keeps_runs_whole
        self.encoded = {}
        self.images = {}

    def update(self, step):
        super().update(step)
        for admission in step.admitted:
            self.images[admission.row] = admission.images
            self.tokens[admission.row] = with_images_spelled(self.tokens[admission.row], admission.images)
        assert self.embed(step.images) == self.wanted(step)

    def embed(self, images):
        if images is None:
            return {}
        for key in images.dropped:
            del self.encoded[key]
        for image in images.encodes:
            assert image.pixels and image.key not in self.encoded
            self.encoded[image.key] = image.num_tokens
        assert sum(self.encoded.values()) <= self.capacity
        assert images.slices and all(part.key in self.encoded for part in images.slices)
        return {
            place: (part.key, part.first_in_image + offset)
            for part in images.slices
            for offset, place in enumerate(part.in_step)
        }

    def wanted(self, step):
        in_step = []
        for request in step.requests:
            found = image_tokens_of(self.images[request.row])
            in_step += [found.get(place) for place in range(request.start, request.end)]
            assert not (self.keeps_runs_whole and request.end - 1 in found and request.end in found)
        return {place: token for place, token in enumerate(in_step) if token}


def random_prompt(rng, images):
    pieces = [rng.choice(images) if rng.random() < 0.6 else [1] * rng.randint(1, 9) for _ in range(rng.randint(1, 6))]
    return prompt_of(*pieces)


@pytest.mark.parametrize("seed", range(3000 if os.environ.get("FULL_SWEEP") else 150))
def test_every_image_token_gets_its_embedding_and_every_request_ends(seed):
    rng = random.Random(seed)
    bidirectional = rng.choice(["none", "all"])
    layout = layout_of(*rng.choice(LAYOUTS if bidirectional == "none" else LAYOUTS[:2]))
    images = [(name, *(rng.randint(1, 6) for _ in range(rng.randint(1, 3)))) for name in "abcde"]
    max_tokens = max(sum(lengths) for _, *lengths in images)
    budget = rng.randint(4, 30) if bidirectional == "none" else 2 * (max_tokens + 4)
    prompts = [random_prompt(rng, images[: rng.randint(1, 5)]) for _ in range(10)]
    slabs = layout.slabs_for(max(map(len, map(Prompt.token_ids, prompts))) + 6, budget) + rng.choice([0, 3, 100])
    stages = rng.choice([1, 1, 3])
    planner, capacity = image_scheduler(max_tokens, budget, bidirectional)
    limit = ChunkLimit(rng.choice([0, 0, 3]))
    scheduler = Scheduler(layout, slabs, 4, budget, stages=stages, chunk_limit=limit, images=planner)
    worker = WorkerWithImages(layout, slabs, capacity, bidirectional != "none")

    wanted = [alone(with_images_spelled(prompt.token_ids(), prompt.images), 6) for prompt in prompts]
    outputs = [[] for _ in prompts]
    aborted = rng.randrange(len(prompts))
    in_flight = deque()
    for turn in range(2000):
        if turn < len(prompts):
            prompts[turn].priority = rng.choice([0, 0, 1, -1])
            sampling = Sampling(max_tokens=6, stop_ids=frozenset([STOP]))
            scheduler.add(NewRequest(turn, prompts[turn], sampling))
        if turn == aborted + 2:
            scheduler.abort([aborted])
        if rng.random() < 0.03:
            scheduler.reset_prefix_cache()
        step = scheduler.schedule()
        assert sum(step.counts) <= budget and all(step.counts)
        if step.rows:
            in_flight.append(worker.run(step))
        else:
            worker.update(step)
        if in_flight and (len(in_flight) > stages or not step.rows):
            for output in scheduler.finish(in_flight.popleft()):
                outputs[output.request_id] += output.tokens
        if turn >= len(prompts) and not (scheduler.has_requests or in_flight):
            break
    wanted[aborted] = wanted[aborted][: len(outputs[aborted])]
    assert outputs == wanted


@pytest.mark.parametrize("size", [15, 40])
def test_a_stream_of_small_images_does_not_starve_a_large_one(size):
    layout = layout_of([None], [1])
    planner, capacity = image_scheduler(max_tokens=40, token_budget=16)
    scheduler = Scheduler(layout, 100, max_running=8, token_budget=16, images=planner)
    worker = WorkerWithImages(layout, 100, capacity, keeps_runs_whole=False)
    scheduler.add(NewRequest(0, prompt_of(("large", size), [1]), Sampling(max_tokens=1)))
    finished = []
    for turn in range(1, 10):
        scheduler.add(NewRequest(turn, prompt_of((str(turn), 2), [1]), Sampling(max_tokens=1)))
        finished += [output.request_id for output in scheduler.finish(worker.run(scheduler.schedule()))]
    assert 0 in finished and finished[0] == 1
