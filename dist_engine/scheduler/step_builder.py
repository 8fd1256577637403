"""A step while it is being scheduled."""

from dataclasses import dataclass, field

from dist_engine.scheduler.request import RunningRequest
from dist_engine.step import Admission, CacheOperation, ScheduledRequest, SchedulerOutput


@dataclass(slots=True)
class StepBuilder:
    token_budget: int  # what is left of it
    requests: list[ScheduledRequest] = field(default_factory=list)
    running: list[RunningRequest] = field(default_factory=list)  # the scheduler's record of each of those
    admitted: list[Admission] = field(default_factory=list)
    operations: list[CacheOperation] = field(default_factory=list)
    draft_length: int = 0

    def build(self) -> SchedulerOutput:
        return SchedulerOutput(self.requests, self.admitted, self.operations, self.draft_length)
