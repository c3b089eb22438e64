"""accelerate's `prepare` takes a DataLoader apart, and builds one of torch's own from the pieces.

That would quietly lose Feedline's workers, state and service. accelerate has no hook for this, so
the name by which it builds loaders is pointed at a function that looks at which one is copied.
"""

import sys
from typing import Any

from torch.utils import data

from feedline.core.callers import frames_of


def follow() -> None:
    if (module := sys.modules.get("accelerate.data_loader")) is not None:
        vars(module)["DataLoader"] = _rebuilt


def _rebuilt(*arguments: Any, **options: Any) -> Any:
    found = (frame.f_locals.get("dataloader") for frame in frames_of("accelerate"))
    original = next((each for each in found if each is not None), None)
    return getattr(original, "_like_this", data.DataLoader)(*arguments, **options)
