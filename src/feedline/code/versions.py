"""The releases that a batch depends on."""

import functools
import sys

import numpy as np

from feedline.core.settings import VERSION


@functools.cache
def versions() -> dict[str, str]:
    """What could change a batch's bytes. NumPy's random streams change only in minor releases."""
    import PIL
    import simplejpeg

    return {
        "Python": "{}.{}".format(*sys.version_info),
        "Feedline": VERSION,
        "NumPy": ".".join(np.__version__.split(".")[:2]),
        "Pillow": PIL.__version__,
        "simplejpeg": simplejpeg.__version__,
    }
