"""Words for what was being made when something went wrong."""

import contextlib
from collections.abc import Callable, Iterator

from feedline.code.causes import redacted, shortage, summary, without_signatures
from feedline.core.errors import BatchError, FeedlineError
from feedline.pipeline import request as requests
from feedline.pipeline.source import place_records
from feedline.storage.files import shown


@contextlib.contextmanager
def explained(subject: Callable[[], str]) -> Iterator[None]:
    """Turn any error into Feedline's own, which says what was being made."""
    try:
        yield
    except BatchError as error:
        raise FeedlineError(f"In {subject()}: {error}") from error.__cause__
    except FeedlineError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and not shortage(error):
            message = (
                f"Cannot read {error.filename or subject()}: {error.strerror or error}. "
                "Check that it is there, and that the workers may read it."
            )
        else:
            message = f"Making {subject()} raised {summary(error)}\n{shortage(error) or ''}"
        raise FeedlineError(without_signatures(message).rstrip()) from redacted(error)


def describe(request: requests.Request) -> str:
    """Name a request with what the trainer knows, which is not the samples' keys."""
    match request:
        case requests.Trial():
            return describe(request.request)
        case requests.Call():
            return request.subject
        case requests.Listing():
            return "the list of files"
        case requests.Indexes():
            return "the indexes of another rank"
        case requests.Revision():
            return f"the commit of {request.branch}"
        case requests.Scan():
            others = f" and {len(request.parts) - 1} more" * (len(request.parts) > 1)
            return f"the index of {shown(request.parts[0].path) or 'the source'}{others}"
        case requests.Pull():
            return f"block {request.blocks} of {shown(request.part.path)}"
        case requests.Collate():
            return f"batch {request.step.number}"
        case requests.Advance():
            return f"the packed rows of lane {request.lanes[0][0]}"
        case requests.Measure():
            return f"the filter's choice of {describe(request.chunk)}"
    places = place_records(request.parts, request.records, request.passes, request.seed)
    first = [places[row] for row in range(min(len(places), 4))]
    names = [f"{index} of {shown(part.path)}" if part.path else str(index) for part, index in first]
    more = f" and {len(places) - len(first)} more" if len(places) > len(first) else ""
    samples = f"sample{'s' * (len(places) > 1)} {', '.join(names)}{more}"
    if not (steps := request.steps):
        return samples
    return f"batch {steps[0].number}{f' and {len(steps) - 1} more' * (len(steps) > 1)} ({samples})"
