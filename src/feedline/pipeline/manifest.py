"""What a source holds, learnt once through requests so that the trainer need not see the files."""

import hashlib
import logging
import os
from collections.abc import Sequence

import numpy as np

from feedline.core.errors import FeedlineError
from feedline.core.progress import with_progress
from feedline.order.keys import Words
from feedline.pipeline.request import Part, Request, Run

log = logging.getLogger("feedline")


class Manifest:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.length = sum(part.count for part in parts)
        contents = b"".join(b"%d:%b" % (part.count, part.digest) for part in parts)
        self.digest = hashlib.sha256(contents).hexdigest()[:32]
        self._starts = np.array([part.first_record for part in parts], np.uint64)

    def parts_holding(self, records: Words) -> tuple[Part, ...]:
        numbers = np.searchsorted(self._starts, records, side="right") - 1
        return tuple(self.parts[number] for number in sorted(set(numbers.tolist())))


def list_parts(run: Run) -> list[Part]:
    (listing,) = run([Request("list")])
    return [Part(os.fsencode(path), number) for number, path in enumerate(listing.value)]


def survey(run: Run) -> Manifest:
    """List the parts, then scan them in parallel."""
    listed = list_parts(run)
    scans = run(Request("scan", (part,)) for part in listed)
    parts, first_record = [], 0
    for scan, part in zip(with_progress(scans, len(listed), "Indexing"), listed, strict=True):
        ((count, digest),) = scan.value
        parts.append(Part(part.encoded_path, part.number, first_record, count, digest))
        first_record += count
    if empty := [part.path for part in parts if part.path and not part.count]:
        others = f" and {len(empty) - 1} more" if len(empty) > 1 else ""
        if len(empty) == len(parts):
            raise FeedlineError(
                f"There are no samples in {empty[0]}{others}. A shard needs files named like "
                "KEY.jpg, and a class folder needs images. Check the path."
            )
        log.warning("There are no samples in %s%s.", empty[0], others)
    return Manifest(parts)
