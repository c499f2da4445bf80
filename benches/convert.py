"""Write a CSV file's rows beside it in other formats. Needs pyarrow.

Usage: convert.py FILE.csv [parquet]
"""

import gzip
import json
import shutil
import sys
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq

source = Path(sys.argv[1])
table = pyarrow.csv.read_csv(source)
# With Spark's pages and page index.
one, many = source.with_suffix(".parquet"), source.with_suffix(".x10")
pq.write_table(table, one, write_page_index=True, max_rows_per_page=20_000)
if sys.argv[2:] != ["parquet"]:
    with open(source, "rb") as plain, gzip.open(f"{source}.gz", "wb", compresslevel=1) as packed:
        shutil.copyfileobj(plain, packed)
    with open(source.with_suffix(".jsonl"), "w") as lines:
        for batch in table.to_batches():
            lines.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())
    # The folder has enough rows to be streamed.
    many.mkdir(exist_ok=True)
    for part in range(10):
        shutil.copy(one, many / f"part-{part}.parquet")
