"""The libraries of the extras `audio` and `video`."""

import contextlib
from collections.abc import Iterator

from feedline.core.errors import FeedlineError


@contextlib.contextmanager
def importing(extra: str) -> Iterator[None]:
    """Around a worker's first import of a decoder. The trainer has no need of its libraries."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise FeedlineError(
            f"Decoding {extra} needs the package {error.name}. Run "
            f"`pip install 'feedline[{extra}]'` on every worker."
        ) from None
