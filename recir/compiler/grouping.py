"""Which batches a kernel for a group of streams takes."""

from typing import NamedTuple

LANE_GROUP = 16  # streams, where they fill the lanes
GAIN = 0.75  # of the time, since the costs are rough and a batch must never be the slower
_FEW_TOKENS = 24  # with more, a stream shares its weights among its own tokens


class Grouping(NamedTuple):
    """When a kernel for a group of streams beats taking them one by one."""

    # What a group costs where streams fill the lanes, in tokens of one stream.
    per_token: float = 0
    per_call: float = 0
    recurrent: bool = True  # or else its products could take one stream's tokens together
    fewest: int = 2  # streams

    def pays(self, streams: int, tokens: int) -> bool:
        groups = -(-streams // LANE_GROUP)
        is_cheaper = groups * (self.per_token + self.per_call / max(1, tokens)) < GAIN * streams
        return streams >= self.fewest and is_cheaper and (self.recurrent or tokens < _FEW_TOKENS)
