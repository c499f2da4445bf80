"""What pyarrow, TensorFlow, NumPy, Pillow and scikit-learn say, for tests to compare with."""

import csv
import datetime
import decimal
import gzip
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

ADULT = "age,workclass,fnlwgt,education,n,marital,job,relation,race,sex,gain,loss,hours,land,income"


def inspect(path, *flags):
    command = ["gradhive", "inspect", path, "--json", "--head=1000000", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, (path, done.stderr)
    found = json.loads(done.stdout)
    assert found["rows"] == len(found["head"]), path
    names = [column["name"] for column in found["columns"]]
    return {name: [row[at] for row in found["head"]] for at, name in enumerate(names)}


def same(ours, theirs):
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    if isinstance(theirs, bytes):
        return ours in (theirs.decode(errors="replace"), "0x" + theirs.hex())
    if isinstance(theirs, bool):
        return ours == str(theirs).lower()
    if isinstance(theirs, float):
        return ours is None if math.isnan(theirs) else np.float32(ours) == np.float32(theirs)
    if isinstance(theirs, decimal.Decimal):
        return ours == float(theirs)
    if isinstance(theirs, datetime.date):
        return type(theirs).fromisoformat(ours) == theirs
    return ours == theirs


def assert_same(path, ours, theirs):
    assert sorted(ours) == sorted(theirs), (path, list(ours), list(theirs))
    for name, values in theirs.items():
        assert same(ours[name], values), (path, name, ours[name][:5], values[:5])


def is_usable(kind):
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return is_usable(kind.value_type) if is_list else not pa.types.is_nested(kind)


def check_parquet(path):
    table = pq.read_table(path, coerce_int96_timestamp_unit="us")
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    ours, theirs = inspect(path), {}
    for name, column in zip(table.column_names, table.columns):
        if not is_usable(column.type):
            del ours[name]
            command = ["gradhive", "inspect", path, "--sparse-features", name]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 2 and f"`{name}` is of type" in done.stderr, done
        elif path.name == "int96_from_spark.parquet":
            # Its last time is beyond Python's years.
            theirs[name], ours[name] = column[:-1].to_pylist(), ours[name][:-1]
        else:
            theirs[name] = column.to_pylist()
    assert_same(path, ours, theirs)


def check_expected_csv(path):
    with open(path, newline="") as file:
        expected = [list(column[1:]) for column in zip(*csv.reader(file))]
    parquet = inspect(str(path).replace("_expect.csv", ".parquet"))
    as_text = [["" if value is None else str(value) for value in own] for own in parquet.values()]
    assert as_text == expected and list(inspect(path).values()) == expected, path


def tensorflow():
    os.environ |= {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3"}
    import tensorflow

    return tensorflow


def check_tfrecord(path):
    tf, theirs = tensorflow(), {}
    for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator():
        for name, feature in tf.train.Example.FromString(record).features.feature.items():
            (value,) = getattr(feature, feature.WhichOneof("kind")).value
            theirs.setdefault(name, []).append(value)
    assert_same(path, inspect(path), theirs)


def check_libsvm(path):
    text = (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig").read()
    lines = [line.split() for line in text.splitlines()]
    # A row in which an index comes twice is a bad record.
    rows = [row for row in lines if len({pair.split(":")[0] for pair in row[1:]}) == len(row) - 1]
    ours = inspect(path, f"--max-bad-records={len(lines) - len(rows)}")
    assert ours.pop("label") == [row[0] for row in rows], path
    pairs = [[pair.split(":") for pair in row[1:]] for row in rows]
    if "features" in ours:
        theirs = {"features": [" ".join(row[1:]) for row in rows]}
    elif "F1" in ours:
        pairs = [sorted(row, key=lambda pair: int(pair[0])) for row in pairs]
        theirs = {f"F{n}": [index for index, _ in own] for n, own in enumerate(zip(*pairs), 1)}
    else:
        keys, values = {key for row in pairs for key, _ in row}, list(map(dict, pairs))
        theirs = {k if k == "qid" else f"X{k}": [row.get(k, "0") for row in values] for k in keys}
    assert_same(path, ours, theirs)


def check_headerless(path, names, separator):
    table = pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(column_names=names, skip_rows=path.name == "adult.test.gz"),
        pyarrow.csv.ParseOptions(delimiter=separator),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    theirs = {name: [cell.strip() for cell in own] for name, own in table.to_pydict().items()}
    assert_same(path, inspect(path, "--column-names", ",".join(names)), theirs)


def check_spectrum(path):
    rows = json.loads((path.parent.parent / "json" / f"{path.stem}.json").read_text())
    assert_same(
        path, inspect(path), {name: [row[name].strip() for row in rows] for name in rows[0]}
    )


def samples(root):
    """Compare every data file in the sample folders under `root`, and print their number."""
    criteo = [f"I{n}" for n in range(1, 14)] + [f"C{n}" for n in range(1, 27)]
    checks = {
        "*.parquet": check_parquet,
        "*_expect.csv": check_expected_csv,
        "tfrecord/*": check_tfrecord,
        "libsvm/*": check_libsvm,
        "*.libfm.gz": check_libsvm,
        "csvs/*": check_spectrum,
        "adult/*.gz": lambda path: check_headerless(path, ADULT.split(","), ","),
        "labelled.tsv.gz": lambda path: check_headerless(path, ["label", *criteo], "\t"),
        "unlabelled.tsv.gz": lambda path: check_headerless(path, criteo, "\t"),
    }
    notes = ("README.md", "LICENSE.txt", "TERMS.txt", "json/*")
    found = (
        p for name in ("formats", "adult", "criteo", "frappe") for p in Path(root, name).rglob("*")
    )
    files = [p for p in found if p.is_file() and not any(map(p.match, notes))]
    for path in files:
        (check,) = (check for pattern, check in checks.items() if path.match(pattern))
        check(path)
    print(len(files))


def copies():
    """Write the same rows with each library's own writer, as `rows.EXTENSION`."""
    tf, rng, count = tensorflow(), np.random.default_rng(0), 3000
    price = np.where(rng.random(count) < 0.1, np.nan, rng.integers(9999, size=count) / 100)
    user, city = rng.integers(50, size=count), rng.choice(["Oslo", "São Paulo", "007", ""], count)
    label = (user % 2 == 0) ^ (rng.random(count) < 0.2)
    arrays = {"price": price, "user_id": user, "city": city, "label": label.astype(np.int8)}
    table = pa.table({name: pa.array(own, from_pandas=True) for name, own in arrays.items()})
    pyarrow.csv.write_csv(table, "rows.csv")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    for codec in ("none", "snappy", "gzip", "brotli", "lz4", "zstd"):
        pq.write_table(table, f"rows.{codec}.parquet", compression=codec, row_group_size=700)
    cents = [None if math.isnan(own) else decimal.Decimal(f"{own:.2f}") for own in price]
    retyped = table.set_column(0, "price", pa.array(cents, pa.decimal128(9, 2)))
    retyped = retyped.set_column(1, "user_id", pa.array(user.astype(np.float32)))
    pq.write_table(retyped.set_column(2, "city", table["city"].dictionary_encode()), "rows.pq")
    np.savez("rows.npz", **arrays)
    np.savez_compressed("rows.compressed.npz", **arrays)
    np.save("rows.npy", np.rec.fromarrays(list(arrays.values()), names=list(arrays)))
    for name, compression in (("rows.tfrecord", ""), ("rows.tfrecord.gz", "GZIP")):
        with tf.io.TFRecordWriter(name, compression) as writer:
            for row in table.to_pylist():
                example = tf.train.Example()
                feature = example.features.feature
                feature["city"].bytes_list.value.append(row["city"].encode())
                for key in ("user_id", "label"):
                    feature[key].int64_list.value.append(row[key])
                if row["price"] is not None:
                    feature["price"].float_list.value.append(row["price"])
                writer.write(example.SerializeToString())


def pictures():
    """Write class folders of noisy stripes that run across, down or nowhere."""
    from PIL import Image

    rng, stripes = np.random.default_rng(0), np.arange(16) // 2 % 2 * 90
    patterns = {"across": stripes[:, None, None], "down": stripes[None, :, None], "plain": 45}
    for split, count in (("train", 512), ("test", 20)):
        for name, pattern in patterns.items():
            Path(split, name).mkdir(parents=True)
            for number in range(count):
                pixels = (rng.integers(160, size=(16, 16, 3)) + pattern).astype(np.uint8)
                Image.fromarray(pixels).save(
                    f"{split}/{name}/{number}.{('png', 'jpg')[number % 2]}"
                )


def auc(path, *labels):
    """Print the weighted AUC of each label, from a file of predictions."""
    from sklearn.metrics import roc_auc_score

    table, found = pq.read_table(path).to_pydict(), {}
    for label in labels:
        truth = [value in (1, "true") for value in table[label]]
        scores = table[f"{label}/probability"]
        found[f"{label}/auc"] = roc_auc_score(truth, scores, sample_weight=table["weight"])
    print(json.dumps(found))


{"samples": samples, "copies": copies, "pictures": pictures, "auc": auc}[sys.argv[1]](*sys.argv[2:])
