"""Writes peers_files.tar.xz again. It needs mosaicml-streaming and array-record, which are large.

It also checks that those libraries read back the values that the tests expect.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from PIL import Image
from streaming import LocalDataset, MDSWriter

sys.path.append(str(Path(__file__).parents[1]))
import packed_by_others as ours


def write_mds(folder, compression, count):
    columns = {name: name.partition(" ")[0] for name in ours.mds_sample(0)}
    with MDSWriter(
        out=str(folder), columns=columns, compression=compression, size_limit=9000
    ) as out:
        for n in range(count):
            out.write(ours.mds_sample(n))
    if not compression:
        for n, sample in enumerate(LocalDataset(str(folder))[:]):
            for name, value in ours.mds_sample(n).items():
                if "jpeg" not in name:
                    np.testing.assert_equal(*(comparable(each) for each in (sample[name], value)))


def comparable(value):
    if isinstance(value, list):
        return list(map(comparable, value))
    return np.array(value) if isinstance(value, Image.Image) else value


def write_records(path, options):
    path.parent.mkdir(exist_ok=True)
    writer = ArrayRecordWriter(str(path), options)
    for record in ours.RECORDS:
        writer.write(record)
    writer.close()
    assert ArrayRecordReader(str(path)).read_all() == ours.RECORDS


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    write_mds(folder / "mds", None, 40)
    for compression in ("zstd:7", "gz", "bz2", "br"):
        write_mds(folder / f"mds-{compression.partition(':')[0]}", compression, 2)
    for number, options in enumerate(ours.RECORD_OPTIONS):
        write_records(folder / "array_record" / f"{number}.array_record", options)
    write_records(folder / "transposed.array_record", "transpose")
    with tarfile.open(ours.PEERS_FILES, "w:xz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name)
