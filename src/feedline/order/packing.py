"""Fills rows with whole documents."""

import bisect
from collections.abc import Sequence

POOL = 256  # The documents from which a lane fills its next row.
_WINDOW = 16_384  # Those that are packed together when all lengths are known.


def next_row(sizes: Sequence[int], early: Sequence[int], length: int) -> list[int]:
    """Of waiting documents: the first, and those that fill its row best, the longer the better.

    Taking the first bounds each one's wait. Short ones fit any gap, so they are spared once the
    row is nearly full. A document that is `early` by some passes over its data only fills what the
    others cannot, or it would come again before they have come once.
    """
    room = length - sizes[0]
    enough = max(0, room - length // 512)
    others = [n for n in range(1, len(sizes)) if sizes[n] <= room]
    others.sort(key=sizes.__getitem__, reverse=True)
    others.sort(key=early.__getitem__)
    sums, mask = [1], (2 << room) - 1  # Bit s of sums[k]: some of the first k add up to s.
    for n in others:
        if sums[-1] >> enough:
            break
        sums.append((sums[-1] | sums[-1] << sizes[n]) & mask)
    chosen, left = [0], sums[-1].bit_length() - 1
    for k in reversed(range(len(sums) - 1)):
        if not sums[k] >> left & 1:
            chosen.append(others[k])
            left -= sizes[others[k]]
    return sorted(chosen)


def all_rows(sizes: Sequence[int], length: int) -> list[list[int]]:
    """Best fit, longest first, within windows. Rows are in the order of their first documents."""
    rows: list[list[int]] = []
    for start in range(0, len(sizes), _WINDOW):
        window = range(start, min(start + _WINDOW, len(sizes)))
        gaps: list[tuple[int, int]] = []  # Of the rows that have room, each with its number.
        for n in sorted(window, key=sizes.__getitem__, reverse=True):
            if (place := bisect.bisect_left(gaps, (sizes[n], 0))) < len(gaps):
                gap, row = gaps.pop(place)
            else:
                gap, row = length, len(rows)
                rows.append([])
            rows[row].append(n)
            if gap > sizes[n]:
                bisect.insort(gaps, (gap - sizes[n], row))
    return sorted(map(sorted, rows))
