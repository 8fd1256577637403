"""Dispatch and combine: routed tokens go to the ranks that hold their experts, and the outputs come back.

The group is a rank's counterparts in the other replicas. All TP ranks of a replica have its tokens, so each serves
the experts of its own counterparts, and its result is a term of the all-reduce that follows anyway.

| Form | Sends | The host |
| --- | --- | --- |
| Exact counts | A token once to each rank that has one of its experts | Waits for the counts |
| Fixed slots | The same through peer memory, and else all to all | Waits for nothing, as a CUDA graph needs |
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_engine.parallel.groups import Group
from dist_engine.parallel.layout import ceil_div
from dist_engine.parallel.routed import ExpertRanges, Experts, Routed, WireFormat


def count_rounds(counts: np.ndarray, max_rows: int) -> int:
    """Return how many equal parts of `counts` [senders, receivers] keep what any rank sends or gets within `max_rows`.

    That must be at least the number of ranks.
    """

    def most_rows(counts: np.ndarray) -> int:
        return int(max(counts.sum(axis=0).max(), counts.sum(axis=1).max()))

    rounds = ceil_div(most_rows(counts), max_rows)
    while rounds and most_rows(ceil_div(counts, rounds)) > max_rows:
        rounds += 1
    return rounds


@dataclass(frozen=True)
class ExpertExchange:
    """One rank's end of a layer's exchanges. All ranks of the group call the same method together.

    Each returns every token's weighted sum over the group's experts. A token whose ids are all negative is padding.
    """

    group: Group
    ranges: ExpertRanges
    max_rows: int  # that a rank sends, and that it receives, in one round
    output_dtype: torch.dtype  # of the experts

    @property
    def local_experts(self) -> range:
        return self.ranges.by_rank[self.group.rank]

    def in_slots(self, routed: Routed, experts: Experts) -> Tensor:
        """Every rank brings equally many tokens, and has a slot for each token of each rank."""
        group = self.group
        if group.peers and group.peers.serves_exchange(routed):
            dispatched = group.peers.dispatch(routed, self.ranges)
            return group.peers.combine(experts(dispatched), dispatched)
        # NCCL's sizes are fixed in a graph, and an all-to-all that is sized for the worst case is an all-gather.
        wire = WireFormat.of(routed)
        gathered = group.all_gather(wire.pack(routed)).flatten(0, 1)
        outputs = experts(wire.unpack(gathered, self.local_experts.start))
        return group.reduce_scatter(outputs.unflatten(0, (group.size, -1)))

    def in_exact_counts(self, routed: Routed, experts: Experts, in_fp8: bool = False) -> Tensor:
        """Ranks bring any numbers of tokens. All see the same counts, and so run the same rounds."""
        rank = self.group.rank
        counts, tokens_by_receiver = self._exchange_counts(routed.ids)
        wire = WireFormat.of(routed, in_fp8)
        packed = wire.pack(routed)
        total = torch.zeros_like(routed.tokens, dtype=torch.promote_types(self.output_dtype, torch.float32))
        rounds = count_rounds(counts, self.max_rows)
        for index in range(rounds):
            starts = counts * index // rounds
            stops = counts * (index + 1) // rounds
            shares = zip(tokens_by_receiver, starts[rank], stops[rank], strict=True)
            sent_tokens = torch.cat([tokens[start:stop] for tokens, start, stop in shares])
            returned = self._run_round(packed, sent_tokens, stops - starts, wire, experts)
            total.index_add_(0, sent_tokens, returned.to(total.dtype))
            del returned  # or it would add to the next round's peak
        return total.to(self.output_dtype)

    def _exchange_counts(self, ids: Tensor) -> tuple[np.ndarray, Sequence[Tensor]]:
        """Return every rank's counts [senders, receivers], and the tokens that this rank sends to each."""
        is_sent = self.ranges.destinations(ids)
        counts = self.group.all_gather(is_sent.sum(dim=1)).cpu().numpy()
        return counts, is_sent.nonzero()[:, 1].split(counts[self.group.rank].tolist())

    def _run_round(
        self, packed: Tensor, sent_tokens: Tensor, counts: np.ndarray, wire: WireFormat, experts: Experts
    ) -> Tensor:
        """Send these rows of `packed`, which are in the order of their receivers, and return the output for each."""
        group = self.group
        send_counts = counts[group.rank].tolist()
        receive_counts = counts[:, group.rank].tolist()
        received = group.all_to_all_rows(packed.index_select(0, sent_tokens), send_counts, receive_counts)
        if len(received):
            outputs = experts(wire.unpack(received, self.local_experts.start))
        else:
            outputs = received.new_empty(0, wire.hidden, dtype=self.output_dtype)
        return group.all_to_all_rows(outputs, receive_counts, send_counts)
