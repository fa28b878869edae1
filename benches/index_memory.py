"""The memory of an epoch over a dataset, and over one with ten times the records."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

RECORDS = 100_000
COPIES = (3, 30)
TEXT_BYTES = 1000
EPOCH = """
import sys, psutil, feedline as fl
size = lambda: psutil.Process().memory_info().rss
before = size()
data = fl.open(sys.argv[1])
opened = peak = size()
# With this budget, the smaller dataset fills the shuffle's window too.
loader = fl.Loader(data, 256, shuffle=True, memory="96MB", prefetch_next_epoch=False)
for step, _ in enumerate(loader):
    peak = max(peak, size()) if step % 20 == 0 else peak
print([len(data), opened - before, peak - opened])
"""


def write(path: Path) -> None:
    texts = [np.random.bytes(TEXT_BYTES // 2).hex() for _ in range(RECORDS)]
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"n": range(RECORDS), "text": texts}), path, row_group_size=1000)
        return
    with pa.output_stream(path) as file:
        for n, text in enumerate(texts):
            if path.suffix == ".tar":
                info = tarfile.TarInfo(f"{n:08}.txt")
                info.size = TEXT_BYTES
                file.write(info.tobuf(tarfile.USTAR_FORMAT) + text.encode().ljust(1024, b"\0"))
            else:
                file.write(json.dumps({"n": n, "text": text}).encode() + b"\n")
        file.write(bytes(1024) if path.suffix == ".tar" else b"")


def main() -> None:
    print(f"{'format':10} {'records':>10} {'open MB':>8} {'epoch MB':>9} {'bytes a record':>15}")
    for kind in ("tar", "jsonl", "jsonl.zst", "parquet"):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name, "data")
            smaller = None
            folder.mkdir()
            write(original := Path(name, f"shard.{kind}"))
            for copies in COPIES:
                for copy in range(len(list(folder.iterdir())), copies):
                    (folder / f"{copy:02}.{kind}").symlink_to(original)
                command = [sys.executable, "-c", EPOCH, folder]
                env = os.environ | {"FEEDLINE_CACHE_DIR": name}
                # The first run builds the indexes.
                runs = [
                    subprocess.run(command, env=env, capture_output=True, check=True)
                    for _ in range(2)
                ]
                records, index, epoch = json.loads(runs[1].stdout)
                each = (
                    ""
                    if smaller is None
                    else f"{(index - smaller[1]) / (records - smaller[0]):.1f}"
                )
                print(
                    f"{kind:10} {records:10,} {index / 1e6:8.1f} {epoch / 1e6:9.1f} {each:>15}",
                    flush=True,
                )
                smaller = records, index


if __name__ == "__main__":
    main()
