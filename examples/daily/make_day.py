"""Write one day of made-up clicks as Spark would: Snappy Parquet parts in Hive partitions."""

import argparse
import os
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

USERS, ITEMS, TOPICS = 2000, 500, 5
PARTS = {"train": 5, "validation": 1, "test": 1}
PART_ROWS = 20_000


def clicks(rng: np.random.Generator) -> pa.Table:
    """Clicks follow from the user, the item, its price and the history's topic."""
    user, item = rng.integers(USERS, size=PART_ROWS), rng.integers(ITEMS, size=PART_ROWS)
    topic, hour = rng.integers(TOPICS, size=PART_ROWS), rng.integers(24, size=PART_ROWS)
    history = [rng.integers(ITEMS // TOPICS, size=rng.integers(9)) * TOPICS + own for own in topic]
    price, device = rng.lognormal(3, 1, PART_ROWS), rng.choice(["phone", "desk"], PART_ROWS)
    appeal = 2 * (item % TOPICS == topic) + 0.5 * topic + item % 3 + user % 2 - np.log(price)
    click = rng.logistic(size=PART_ROWS) < appeal
    purchase = click & (rng.logistic(size=PART_ROWS) < 2 * (hour >= 18) * (device == "desk") - 1)
    columns = {
        "user_id": user,
        "item_id": item,
        "history": history,
        "price": pa.array(price, mask=rng.random(PART_ROWS) < 0.02),
        "hour": hour.astype(np.int32),
        "device": device,
        "weight": rng.choice([0.5, 1, 2], PART_ROWS),
        "click": click.astype(np.int32),
        "purchase": purchase,
    }
    return pa.table(columns)


def file_system(root: str) -> tuple[fs.FileSystem, str]:
    if not root.startswith("s3://"):
        return fs.LocalFileSystem(), os.path.abspath(root)
    s3 = fs.S3FileSystem(
        access_key=os.environ["AWS_ACCESS_KEY_ID"],
        secret_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        session_token=os.environ.get("AWS_SESSION_TOKEN"),
        region=os.environ.get("AWS_REGION", "us-east-1"),
        endpoint_override=os.environ.get("AWS_ENDPOINT_URL"),
    )
    return s3, root.removeprefix("s3://")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="a folder, or the s3:// URL of a bucket that exists")
    parser.add_argument("day", help="such as 2026-01-01")
    args = parser.parse_args()
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    files, root = file_system(args.root)
    rng = np.random.default_rng(zlib.crc32(args.day.encode()))
    for split, parts in PARTS.items():
        folder = f"{root}/clicks/day={args.day}/split={split}"
        files.create_dir(folder)
        for part in range(parts):
            pq.write_table(clicks(rng), f"{folder}/part-{part:05}.snappy.parquet", filesystem=files)
        files.open_output_stream(f"{folder}/_SUCCESS").close()


if __name__ == "__main__":
    main()
