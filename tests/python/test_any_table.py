"""A table gets the same scores whichever program wrote it, in whichever format."""

import json
import runpy

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from conftest import ROOT

import gradhive

TABLES = runpy.run_path(ROOT / "tests/random_tables.py")


def write_every_way(table):
    frame = table.to_pandas()
    lists = [field.name for field in table.schema if pa.types.is_list(field.type)]
    as_text = table
    for name in lists:
        texts = [None if own is None else json.dumps(own) for own in table[name].to_pylist()]
        as_text = as_text.set_column(table.column_names.index(name), name, [texts])
    if "dwell" in frame:
        # pyarrow's CSV has a duration's ticks, without their unit.
        as_text = as_text.drop_columns("dwell").append_column(
            "dwell", [frame.dwell.dt.total_seconds() * 1e3]
        )
    items = {name: frame[name].map(list, na_action="ignore") for name in lists}
    writers = {
        "pyarrow.parquet": lambda path: pyarrow.parquet.write_table(table, path),
        "pyarrow.csv": lambda path: pyarrow.csv.write_csv(as_text, path),
        "pandas.parquet": frame.to_parquet,
        "pandas.csv": frame.to_csv,
        "items.tsv": lambda path: frame.assign(**items).to_csv(path, sep="\t", na_rep="NaN"),
        "typed.csv": table.to_pandas(types_mapper=pd.ArrowDtype).to_csv,
        "pandas.jsonl": lambda path: frame.to_json(
            path, orient="records", lines=True, date_format="iso", double_precision=15
        ),
    }
    for path, write in writers.items():
        write(path)
    return list(writers)


@pytest.mark.parametrize("seed", range(4))
def test_any_table_gets_the_same_scores_from_pandas_and_pyarrow_in_any_format(seed):
    paths = write_every_way(TABLES["table"](seed))
    source = ["pyarrow.parquet", "pandas.csv", "pandas.jsonl", "pyarrow.csv"][seed % 4]
    gradhive.train(model_def="deepfm", training_data=source, job_dir="job")
    TABLES["assert_same_scores"](gradhive.load("job"), paths)
