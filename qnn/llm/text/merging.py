"""The loop of byte-pair encoding.

The `tokenizers` package takes 50 MB and a third of a second to build its tables for a small
vocabulary, and three times that for Qwen's, which would be most of a model's start.
"""

import heapq
from collections.abc import Callable


def merged(text: str, rank_of: Callable[[str, str], float | None]) -> list[str]:
    """Start from characters, and join the neighbours of the lowest rank until none has one."""
    # The end of the piece that starts at each place, and the start of the one that ends there.
    ends = {at: at + 1 for at in range(len(text))}
    starts = {at + 1: at for at in range(len(text))}
    candidates: list[tuple[float, int, int, int]] = []

    def consider(middle: int) -> None:
        if middle in starts and middle in ends:
            start, end = starts[middle], ends[middle]
            if (rank := rank_of(text[start:middle], text[middle:end])) is not None:
                heapq.heappush(candidates, (rank, start, middle, end))

    for at in range(len(text)):
        consider(at)
    while candidates:
        _, start, middle, end = heapq.heappop(candidates)
        if ends.get(start) == middle and ends.get(middle) == end:
            del ends[middle], starts[middle]
            ends[start], starts[end] = end, start
            consider(start)
            consider(end)
    return [text[start:end] for start, end in ends.items()]
