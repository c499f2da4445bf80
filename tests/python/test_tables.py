"""Delta tables, and columns that `predict` keeps."""

import datetime
import decimal
import json
import struct
import uuid
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import export, run
from deltalake import DeltaTable, write_deltalake

TRAIN = ["gradhive", "train", "--model-def=lr", "--dense-features=x", "--minibatch-size=16"]


def rows(ids, **more):
    ids = list(ids)
    columns = {"id": ids, "x": [i % 7 / 2 for i in ids], "label": [int(i % 7 > 3) for i in ids]}
    return pa.table(columns | more)


def read(path):
    """The rows that gradhive reads, in the order of their ids."""
    found = json.loads(run("gradhive", "inspect", path, "--json", "--head=9999").stdout)
    names = [column["name"] for column in found["columns"]]
    assert found["rows"] == len(found["head"])
    return sorted((dict(zip(names, row)) for row in found["head"]), key=lambda row: row["id"])


def ids(path):
    return [row["id"] for row in read(path)]


def refusal(path):
    return run("gradhive", "inspect", path, code=2).stderr


def commit(table, *actions):
    log = Path(table, "_delta_log")
    version = len(list(log.glob("*.json")))
    (log / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def z85(data):
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = struct.iter_unpack(">I", data + bytes(-len(data) % 4))
    return "".join(
        digits[word // 85**place % 85] for (word,) in words for place in range(4, -1, -1)
    )


def delete_by_vector(table, places, is_inline=False):
    """Deletes rows of the table's first file as Spark would. `deltalake` writes no vectors."""
    first = Path(table, "_delta_log", f"{0:020}.json").read_text().splitlines()
    [added] = [action["add"] for action in map(json.loads, first) if "add" in action]
    # Delta's magic number, and a Roaring bitmap of one array.
    bitmap = struct.pack("<IQI", 1681511377, 1, 0)
    bitmap += struct.pack(f"<IIHHI{len(places)}H", 12346, 1, 0, len(places) - 1, 16, *places)
    vector = {"sizeInBytes": len(bitmap), "cardinality": len(places)}
    if is_inline:
        vector |= {"storageType": "i", "pathOrInlineDv": z85(bitmap)}
    else:
        name = uuid.UUID(int=7)
        framed = struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
        Path(table, f"deletion_vector_{name}.bin").write_bytes(framed)
        vector |= {"storageType": "u", "pathOrInlineDv": z85(name.bytes), "offset": 1}
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    commit(
        table,
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": added | {"deletionVector": vector}},
    )


def test_only_live_rows_are_read_from_above_a_table_and_from_inside_it():
    table, places = "my lake/t", ["a/b c", None, "100%", "us"]
    write_deltalake(table, rows(range(100, 108), place=places * 2), partition_by=["place"])
    [replaced] = Path(table, "place=us").iterdir()
    write_deltalake(table, rows(range(8), place=places * 2), mode="overwrite")
    DeltaTable(table).create_checkpoint()
    DeltaTable(table).delete("id = 0")
    pq.write_table(rows([200]), f"{table}/place=us/uncommitted.parquet")
    Path("link").symlink_to(f"{table}/place=us")

    assert [row["place"] or None for row in read(table)] == (places * 2)[1:]
    for path in ["my lake", "my lake/*", "my lake/**/*.parquet", f"{table}/place=*"]:
        assert ids(path) == list(range(1, 8)), path
    for path in [f"{table}/place=us", f"{table}/place=us/*.parquet", "link"]:
        assert ids(path) == [3, 7], path
    assert "has no live rows of the Delta table" in refusal(replaced)


def test_a_column_that_a_table_gained_is_missing_in_its_older_files():
    write_deltalake("t", rows([1]))
    write_deltalake("t", rows([2], city=["Lima"]), mode="append", schema_mode="merge")
    assert [row["city"] for row in read("t")] == [None, "Lima"]


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping_follows_renamed_dropped_and_added_columns(mode):
    def field(name, kind, number):
        mapping = {
            "delta.columnMapping.id": number,
            "delta.columnMapping.physicalName": f"c{number}",
        }
        return {"name": name, "type": kind, "nullable": True, "metadata": mapping}

    def stored(kind, number):
        name = f"c{number}" if mode == "name" else f"imported{number}"
        return pa.field(name, kind, metadata={"PARQUET:field_id": str(number)})

    # The first `x`, number 2, was dropped, and another was added.
    user = field("user", {"type": "struct", "fields": [field("age", "long", 4)]}, 3)
    fields = [field("id", "long", 1), user, field("day", "string", 5), field("x", "long", 6)]
    inner = stored(pa.int64(), 4)
    schema = pa.schema(
        [stored(pa.int64(), 1), stored(pa.int64(), 2), stored(pa.struct([inner]), 3)]
    )
    Path("t/_delta_log").mkdir(parents=True)
    added = []
    for number, folder in enumerate(["day=mon", "Xq"]):
        Path("t", folder).mkdir()
        columns = [[number], [9], [{inner.name: 30 + number}]]
        pq.write_table(pa.table(columns, schema=schema), file := Path("t", folder, "a.parquet"))
        about = {"size": file.stat().st_size, "modificationTime": 0, "dataChange": True}
        path = f"{folder}/a.parquet"
        added.append({"add": {"path": path, "partitionValues": {"c5": "mon"}, **about}})
    metadata = {
        "id": str(uuid.UUID(int=1)),
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": ["day"],
        "configuration": {"delta.columnMapping.mode": mode, "delta.columnMapping.maxColumnId": "6"},
    }
    protocol = {"minReaderVersion": 2, "minWriterVersion": 5}
    commit("t", {"protocol": protocol}, {"metaData": metadata}, *added)

    assert read("t") == [{"id": n, "user.age": 30 + n, "x": None, "day": "mon"} for n in (0, 1)]
    assert "doesn't keep its files by partition" in refusal("t/day=mon")


def test_a_table_with_a_feature_that_is_not_known_is_refused_by_its_name():
    write_deltalake("t", rows([1]))
    features = {"readerFeatures": ["timeLoops"], "writerFeatures": ["timeLoops"]}
    commit("t", {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    assert "timeLoops" in refusal("t")


@pytest.mark.parametrize("is_inline", [False, True])
def test_rows_in_a_deletion_vector_are_neither_trained_on_nor_predicted(is_inline):
    deleted = [0, 1, *range(90, 700, 3), 999]
    live = [i for i in range(1000) if i not in deleted]
    write_deltalake("t", rows(range(1000)))
    delete_by_vector("t", deleted, is_inline)
    pq.write_table(rows(live), "plain.parquet")
    # Workers fetch each block from the file, or else copy it whole.
    flags = ["--shuffle-block-records=50"] if is_inline else []
    for data in ["t", "plain.parquet"]:
        run(*TRAIN, *flags, f"--training-data={data}", f"--job-dir={data}.job")
    assert export("t.job") == export("plain.parquet.job")

    flags = ["--model=t.job", "--prediction-data=t", "--keep-columns=id", "--output=out.parquet"]
    run("gradhive", "predict", *flags)
    assert pq.read_table("out.parquet")["id"].to_pylist() == live


def test_a_job_keeps_its_version_of_a_table_until_that_is_vacuumed():
    write_deltalake("t", rows(range(200)))
    train = [*TRAIN, "--training-data=t", "--validation-data=t", "--export=last"]
    run(*train, "--job-dir=straight", "--num-epochs=2")
    assert "version 0 of the Delta table" in run(*train, "--job-dir=job").stderr
    write_deltalake("t", rows(range(500, 600)), mode="overwrite")
    assert "which is now at version 1" in run(*train, "--job-dir=job").stderr

    Path("job/index.json").unlink()
    run(*train, "--job-dir=job", "--num-epochs=2")
    assert export("job") == export("straight")

    DeltaTable("t").vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)
    assert "VACUUM must keep" in run(*train, "--job-dir=job", "--num-epochs=3", code=2).stderr


def test_kept_columns_come_out_as_they_went_in():
    moment = datetime.datetime(2026, 3, 1, 12, 30, 15, 123456)
    kept = {
        "at": pa.array([moment, None, moment], pa.timestamp("ns", "Asia/Tokyo")),
        "day": pa.array([moment.date(), None, moment.date()]),
        "took": pa.array([1, None, 3], pa.duration("ms")),
        "price": pa.array([decimal.Decimal("1.50"), None, decimal.Decimal("-2.00")]),
        "small": pa.array([1, None, 3], pa.int8()),
        "ratio": pa.array([0.1, None, float("inf")], pa.float32()),
        "huge": pa.array([2**64 - 1, None, 0], pa.uint64()),
        "seen": [True, None, False],
        "text": pa.array([" 007", None, ""], pa.large_string()),
        "kind": pa.array(["a", None, "a"]).dictionary_encode(),
        "items": [[{"n": 1}, None], None, []],
        "user": [{"age": 30, "tags": ["a"]}, None, {"age": None, "tags": None}],
        "counts": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int64())),
    }
    Path("in").mkdir()
    for name, copies in [("a", 70), ("b", 1)]:
        pq.write_table(pa.concat_tables([rows([3, 4, 5], **kept)] * copies), f"in/{name}.parquet")
    run(*TRAIN, "--training-data=in", "--job-dir=job")
    predict = ["gradhive", "predict", "--model=job"]
    names = ",".join([*kept, "user.age"])
    run(*predict, "--prediction-data=in", f"--keep-columns={names}", "--output=out.parquet")
    given, found = pq.read_table("in"), pq.read_table("out.parquet")
    assert found.column_names == [*kept, "user.age", "probability"]
    for name in kept:
        assert found[name].type == given[name].type, name
        assert found[name].to_pylist() == given[name].to_pylist(), name
    assert found["user.age"].to_pylist() == [30, None, None] * 71

    Path("in.csv").write_text("code;x;n\n007;1,50;36.0\n 12;2,25;36\n")
    texts = {"code": ["007", " 12"], "x": ["1,50", "2,25"], "n": ["36.0", "36"]}
    run(*predict, "--prediction-data=in.csv", "--keep-columns=code,x,n", "--output=out.parquet")
    assert pq.read_table("out.parquet", columns=list(texts)).to_pydict() == texts
