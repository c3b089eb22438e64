"""`cache`. What it keeps is in `execution/caches.py`."""

from dataclasses import dataclass

from feedline.stages.stage import Marker


@dataclass(frozen=True)
class Cache(Marker):
    """Keeps what the stages before it have made."""

    key_name = "Cache"

    name: str | None
    digest: str = ""  # See `pipeline/digests.py`.

    @property
    def kept_under(self) -> tuple[str | None, str]:
        return self.name, self.digest

    def keeps(self, field: str | int) -> bool:
        return True
