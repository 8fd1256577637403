"""A step while it is being scheduled."""

from dataclasses import dataclass, field

from dist_engine.scheduler.request import RunningRequest
from dist_engine.step import (
    AdapterOperation,
    Admission,
    CacheOperation,
    ScheduledRequest,
    SchedulerOutput,
    StepImages,
    StoreCopy,
)


@dataclass(slots=True)
class StepBuilder:
    token_budget: int  # what is left of it
    max_chunk: int  # the most tokens of one prompt
    decodes_left: int  # how many more requests may decode
    reserved: int = 0  # of the budget, for long prompts that are scheduled later
    is_admitting: bool = True  # until a waiting request has found no room
    admits_adapters: bool = True  # until a request that is due has found no slot for its own
    admitted_size: int = 0  # the tokens and settings of `admitted`
    prefills: list[RunningRequest] = field(default_factory=list)  # of the priorities so far, in the step or not
    requests: list[ScheduledRequest] = field(default_factory=list)
    running: list[RunningRequest] = field(default_factory=list)  # the scheduler's record of each of those
    admitted: list[Admission] = field(default_factory=list)
    operations: list[CacheOperation] = field(default_factory=list)
    copies: list[StoreCopy] = field(default_factory=list)
    adapters: list[AdapterOperation] = field(default_factory=list)
    draft_length: int = 0
    images: StepImages | None = None

    @property
    def available(self) -> int:
        return self.token_budget - self.reserved

    def build(self) -> SchedulerOutput:
        return SchedulerOutput(
            self.requests,
            self.admitted,
            self.operations,
            self.draft_length,
            copies=self.copies,
            adapters=self.adapters,
            images=self.images,
        )
