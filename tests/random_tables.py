"""Seeded tables with the kinds of column that people have, for tests that write them many ways."""

import datetime
import decimal
import random

import pyarrow as pa

ROWS = 400
DAY = datetime.datetime(2026, 1, 1)
WORDS = ["Zürich", "São Paulo", "New York", "a,b", 'say "hi"', "it's", "東京", "x;y", "NA"]

# Each kind has its Arrow type, and a function from a random generator to one value.
KINDS = {
    "user_id": (pa.int64(), lambda r: r.randrange(40)),
    "hashed_id": (pa.int64(), lambda r: 2**52 + r.randrange(9)),
    "code": (pa.int32(), lambda r: r.choice([1001, 1002, 1005])),
    "amount": (pa.float64(), lambda r: round(r.lognormvariate(0, 2), 4)),
    "tiny": (pa.float64(), lambda r: r.randrange(1, 99) / 1e7),
    "large": (pa.float64(), lambda r: 2026010100 + r.randrange(4000) / 4),
    "ratio": (pa.float32(), lambda r: r.randrange(-999, 999) / 100),
    "price": (pa.decimal128(9, 2), lambda r: decimal.Decimal(r.randrange(99999)).scaleb(-2)),
    "member": (pa.bool_(), lambda r: r.random() < 0.5),
    "city": (pa.string(), lambda r: r.choice(WORDS)),
    "day": (pa.date32(), lambda r: DAY.date() + datetime.timedelta(r.randrange(9))),
    "seen": (pa.timestamp("us"), lambda r: DAY + datetime.timedelta(hours=6 * r.randrange(9))),
    "sent": (
        pa.timestamp("us", "Europe/Paris"),
        lambda r: DAY.replace(tzinfo=datetime.UTC) + datetime.timedelta(seconds=r.randrange(9) / 2),
    ),
    "dwell": (pa.duration("us"), lambda r: datetime.timedelta(seconds=r.randrange(9999) / 4)),
    "history": (pa.list_(pa.int64()), lambda r: r.sample(range(30), r.randrange(4))),
    "tags": (pa.list_(pa.string()), lambda r: r.sample(WORDS, r.randrange(3))),
    "vector": (pa.list_(pa.float64()), lambda r: [r.randrange(-99, 99) / 8 for _ in range(3)]),
}


def table(seed, without=()):
    """Most kinds in a random order, some with nulls, and a label."""
    r, columns = random.Random(seed), {}
    for name in r.sample(sorted(KINDS.keys() - without), 12):
        (kind, value), nulls = KINDS[name], r.choice([0, 0.1])
        values = [None if r.random() < nulls else value(r) for _ in range(ROWS)]
        columns[name] = pa.array(values, kind)
    return pa.table({**columns, "label": [r.randrange(2) for _ in range(ROWS)]})


def assert_same_scores(model, paths):
    """Each of `paths` holds one table. They are scored together, since a job takes a second."""
    scores = model.predict(paths)["probability"].to_numpy().reshape(len(paths), ROWS)
    assert len(set(scores[0])) > ROWS * 0.9
    worst = {str(path): abs(own - scores[0]).max() for path, own in zip(paths, scores)}
    assert max(worst.values()) < 1e-6, worst
