"""Words for a machine that has no thread, descriptor or memory left."""

import errno
import threading
from collections.abc import Callable

from feedline.core.errors import WorkersError

_FIXES = {
    errno.EMFILE: "Raise `ulimit -n`, or use fewer workers.",
    errno.ENFILE: "Raise the system's fs.file-max, or use fewer workers.",
    errno.ENOMEM: "Free some memory, raise `ulimit -v`, or use fewer workers.",
    errno.EAGAIN: "Raise `ulimit -u` or the container's limit on processes, or use fewer workers.",
}


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def is_shortage(error: Exception) -> bool:
    return getattr(error, "errno", None) in _FIXES


def with_fix(error: Exception, otherwise: str = "Check the limits in `ulimit -a`.") -> str:
    """Why a call failed and what to do. A shortage can strike any call, and has its own fix."""
    return f"{reason(error)}. {_FIXES.get(getattr(error, 'errno', 0), otherwise)}"


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=f"feedline-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        raise WorkersError(
            "Cannot start a thread. Raise `ulimit -u`, `ulimit -v` or the container's limit on "
            "processes, or use fewer workers."
        ) from None
    return thread
