"""Images with COCO's annotations."""

from dataclasses import dataclass

from feedline.core.errors import FeedlineError, NoClassesError, one_of
from feedline.dataset.dataset import Dataset
from feedline.formats.coco import Coco, Schema
from feedline.pipeline.source import Listed, Streaming
from feedline.sources import scans
from feedline.sources.fields import Fields, stored_names
from feedline.sources.indexed_files import IndexedFiles
from feedline.storage.files import shown, stat
from feedline.storage.listing.listing import PathLike, absolute

_MAX_CLASSES = 1_000_000


def coco(
    annotations: PathLike,
    root: PathLike,
    *,
    fields: Fields = None,
    masks: bool = False,
    stream: bool | Streaming = False,
) -> Dataset:
    """Read a dataset in COCO's format, and give each image with its annotations.

    A sample has `image` (the file's bytes), `boxes` (float32 x1, y1, x2, y2 in pixels), `labels`
    (category ids), and the other keys of the image and its annotations. The dataset's `classes`
    holds the categories' names.

    Args:
        annotations: The path or URL of the JSON file.
        root: The folder that holds the images.
        fields: A list of the fields to give, or a dict that also renames them. Asking for fewer is
            faster.
        masks: If true, each sample also has `masks`, a uint8 array of shape (objects, height,
            width). For polygons, workers need `pip install 'feedline[coco]'`.
        stream: If true or a `Streaming`, the result is a stream. The files are still indexed first.
    """
    one_of("masks", masks, (True, False))
    selection = stored_names(fields, "fields", {"pixels": "image"})
    data = _Annotations.dataset([absolute(annotations)], Coco(selection, masks), stream)
    for name, field in (selection or {"image": "image"}).items():
        if field == "image":
            data = data.read(name, absolute(root))
    return data


@dataclass(frozen=True, eq=False)
class _Annotations(IndexedFiles):
    format: Coco

    def list_parts(self) -> list[Listed]:
        first, *others = super().list_parts()
        if others:
            raise FeedlineError(
                f"coco reads one file of annotations, but got {shown(first.path)} and "
                f"{len(others)} more. Name one, and join several datasets with concat."
            )
        return [first]

    def terms(self, index: scans.Index) -> bytes:
        self.format.check(Schema.of(index.table), shown(index.contents.file.path))
        return super().terms(index)

    def class_names(self) -> list[str] | None:
        file = stat(self.list_parts()[0].path)
        if not (names := Schema.of(scans.scan(self.format, file).table).categories):
            return None
        if min(names) < 0 or max(names) >= _MAX_CLASSES:
            raise NoClassesError(
                f"The categories of {shown(file.path)} have ids from {min(names)} to {max(names)}, "
                "which cannot be indexes of a list. Read their names from the file."
            )
        return [names.get(label, "") for label in range(max(names) + 1)]
