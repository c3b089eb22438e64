"""Names on the Hugging Face Hub: `hf://[datasets/]ORG/NAME[@REVISION]/path`."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

COMMIT = re.compile(r"[0-9a-f]{40}")

_KIND = r"(?:(datasets|spaces|models)/|(?!(?:datasets|spaces|models)/))"
_NAME = re.compile(
    rf"(?i:hf)://{_KIND}(\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(refs/(?:convert/[\w.-]+|pr/\d+)|[^/{]+))?(?:/(.*))?",
    re.ASCII | re.DOTALL,
)


class HubName(NamedTuple):
    kind: str
    repository: str
    revision: str
    path: str

    @property
    def branch(self) -> str:
        """What a run fixes to one commit. States hold this spelling."""
        return f"hf://{self.kind}/{self.repository}@{self.revision.replace('/', '%2F')}"


def is_hub(path: str) -> bool:
    """The hub's buckets have no commits, and are left to fsspec."""
    return path[:5].lower() == "hf://" and not path.startswith("buckets/", 5)


def parse(url: str) -> HubName | None:
    if not (is_hub(url) and (match := _NAME.fullmatch(url))):
        return None
    kind, repository, revision, path = match.groups()
    return HubName(kind or "models", repository, unquote(revision or "main"), path or "")


def branches(paths: Iterable[str]) -> list[str]:
    """The revisions that these names rely on, and that can move."""
    names = filter(None, map(parse, filter(is_hub, paths)))
    return sorted({name.branch for name in names if not COMMIT.fullmatch(name.revision)})
