"""`gradhive.train` and `gradhive.load`, on the built-in models."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from conftest import export, run

import gradhive
import gradhive.rendezvous
import gradhive.testing

SETTINGS = dict(
    model_def="deepfm",
    label="clicked",
    dense_features="price",
    sparse_features="user_id,item_id,history,shop,band,pair",
    features={
        "history": {"separator": "|", "namespace": "item_id"},
        "band": {"column": "price", "boundaries": [20, 50]},
        "pair": {"cross": ["shop", "band"]},
    },
    quiet=True,
)


@pytest.fixture(scope="module")
def clicks(template):
    table = pd.read_csv(template / "data/train.csv")
    # Missing values make pandas hold these integers as floats.
    return table.assign(shop=(table.index % 7).where(table.index % 50 > 0))


@pytest.fixture(scope="module")
def trained(clicks, tmp_path_factory):
    job_dir = tmp_path_factory.mktemp("job")
    return gradhive.train(training_data=clicks, validation_data=clicks, job_dir=job_dir, **SETTINGS)


def test_a_table_trains_as_its_file_does_and_its_job_resumes(clicks, trained):
    clicks.to_parquet("clicks.parquet")
    files = dict(training_data="clicks.parquet", validation_data=[Path("clicks.parquet")])
    assert export(gradhive.train(**files, **SETTINGS).job_dir) == export(trained.job_dir)
    for epochs in (1, 2):
        arrow = pa.Table.from_pandas(clicks)
        job = gradhive.train(training_data=arrow, job_dir="job", num_epochs=epochs, **SETTINGS)
    assert job.summary["records_trained"] == 2 * len(clicks)
    with pytest.raises(gradhive.Error, match="holds another job"):
        gradhive.train(training_data=clicks[1:], job_dir="job", num_epochs=2, **SETTINGS)


def test_predict_equals_the_commands_with_unseen_ids_and_missing_values(clicks, trained):
    table = clicks[:600].drop(columns="clicked").sample(frac=1, random_state=0)
    for number, column in enumerate(table):
        table.loc[table.index[number::11], column] = None
    table.loc[table.index[::13], ["user_id", "history", "shop"]] = ["nobody", "i1|new", 99]
    table.astype({"shop": "Int64"}).to_csv("rows.csv", index=False)
    flags = ["--model", trained.job_dir, "--prediction-data=rows.csv", "--output=out.csv"]
    run("gradhive", "predict", *flags)
    expected, model = pd.read_csv("out.csv")["probability"], gradhive.load(trained.job_dir)
    found = model.predict(table, keep_columns=["price"])
    assert found.index.equals(table.index) and found["price"].equals(table["price"])
    for each in (found, model.predict(pa.Table.from_pandas(table)), model.predict("rows.csv")):
        np.testing.assert_allclose(each["probability"], expected, atol=1e-6, rtol=0)
    assert expected.std() > 0.001


def test_evaluate_takes_a_group_and_skew_is_reported(clicks, trained, capfd):
    model, table = trained.load(), clicks.assign(user_id="nobody", day=clicks.index % 5)
    found = model.evaluate(table, group="day", metrics=["auc", "gauc"])
    assert found.records == len(table) and found.metrics.keys() == {"auc", "gauc", "loss"}
    assert found.skew["unseen_ids"]["user_id"]["share"] == 1
    assert "warning: 100.0% of the ids of `user_id` are unseen" in capfd.readouterr().err
    assert model.predict(table).attrs["skew"] == found.skew
    assert trained.skew["unseen_ids"]["user_id"]["share"] == 0


def test_categoricals_are_sparse_and_other_columns_pass_through(clicks):
    table = clicks[["clicked"]].assign(band=pd.cut(clicks["price"], 4))
    table["kind"] = pd.Categorical(clicks.index % 3)
    model = gradhive.train(training_data=table, label="clicked", model_def="fm").load()
    assert model.schema.sparse_names == ["band", "kind"]
    assert model.rows("kind", [2, 3]).any(1).tolist() == [True, False]
    few = table[:2].assign(odd=[1, "a"], day=pd.to_datetime(["2026-01-01", None]))
    found = model.predict(few, keep_columns=["day", "odd"])
    assert found[["day", "odd"]].equals(few[["day", "odd"]]) and found["probability"].notna().all()


def test_rows_are_found_by_raw_value(trained):
    model = trained.load()
    ids, rows = model.table("embedding")

    def row(id):
        return rows[list(ids).index(id)]

    shops = [row(gradhive.value_id("shop", value)) for value in (3, None)]
    np.testing.assert_array_equal(model.rows("shop", [3.0, None, 99]), [*shops, np.zeros(17)])
    np.testing.assert_array_equal(model.rows("shop", np.array(["3"])), shops[:1])
    np.testing.assert_array_equal(model.rows("history", ["i5"]), model.rows("item_id", ["i5"]))
    low, same, high = model.rows("band", pd.Series([21.0, 49.0, 51.0]))
    assert (low == same).all() and (low != high).all()
    assert model.rows("pair", {"shop": [3, 99], "price": [10, 10]}).any(1).tolist() == [True, False]
    assert model.rows("shop", []).shape == (0, 17)
    assert all(tensor.dtype == torch.float32 for tensor in model.state_dict().values())


def test_mistakes_raise_the_commands_own_words(clicks, trained):
    model = trained.load()
    for mistake, told in [
        (lambda: gradhive.train(training_data=clicks, num_epoch=1), "did you mean `num_epochs`"),
        (lambda: gradhive.train(clicks), "give data as `training_data=`"),
        (lambda: gradhive.train(training_data=pd.DataFrame({"a": [1, "b"]})), "column `a`"),
        (lambda: gradhive.train(training_data=clicks[["price", "price"]]), "two columns"),
        (lambda: gradhive.train(training_data=[{"a": 1}]), "not a list"),
        (lambda: model.predict(clicks[:0]), "no rows"),
        (lambda: model.predict(clicks.assign(price=np.inf)), "^the table"),
        (lambda: gradhive.load("nowhere"), "has no model.json"),
        (lambda: model.predict(clicks.drop(columns="price")), "`price`"),
        (lambda: model.rows("shpo", [1]), "did you mean `shop`"),
        (lambda: model.rows("shop", "3"), "give a list"),
    ]:
        with pytest.raises(gradhive.Error, match=told):
            mistake()


def test_ctrl_c_stops_the_job_with_a_checkpoint(template):
    data = f"training_data={str(template / 'data/train.csv')!r}, label='clicked'"
    code = f"import gradhive; gradhive.train({data}, model_def='lr', job_dir='j', num_epochs=10**6)"
    # A shell's background jobs inherit an ignored SIGINT, and Python then sets no handler.
    code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {code}"
    process = subprocess.Popen(
        [sys.executable, "-c", code], stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    while not Path("j/metrics.jsonl").exists() and process.poll() is None:
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGINT)
    said = process.communicate()[1]
    assert "saved a checkpoint" in said and "KeyboardInterrupt" in said


@pytest.mark.parametrize("split_by", [None, "day"])
def test_a_split_holds_out_the_same_records_in_any_format(clicks, split_by):
    table = clicks[["user_id", "item_id", "clicked"]].copy()
    table["day"] = pd.Timestamp("2026-03-01") + pd.to_timedelta(table.index * 7 % 10, "D")
    table.to_csv("rows.csv", index=False)
    table.to_json("rows.jsonl.gz", orient="records", lines=True, date_format="iso")
    table.to_parquet("rows.parquet", row_group_size=1000, write_page_index=True)
    settings = dict(model_def="lr", label="clicked", validation_split=0.3, split_by=split_by)
    # Blocks of a given size are streamed, and not copied.
    settings |= dict(sparse_features="user_id,item_id", shuffle_block_records=50, quiet=True)
    files = ("rows.csv", "rows.jsonl.gz", "rows.parquet")
    jobs = [gradhive.train(training_data=file, **settings) for file in files]
    assert jobs[0].summary["records_evaluated"] == 0.3 * len(table)
    assert all(export(job.job_dir) == export(jobs[0].job_dir) for job in jobs)
    assert all(job.metrics == jobs[0].metrics for job in jobs)


@pytest.mark.parametrize("url", ["hdfs://lake/clicks", "s3://bucket/clicks"])
def test_a_url_that_pathlib_has_shortened_is_refused_wherever_a_path_is_taken(url):
    for use in [
        lambda path: gradhive.train(training_data=path, model_def="lr"),
        lambda path: gradhive.train(training_data="a.csv", model_def="lr", job_dir=path),
        gradhive.train,
        gradhive.load,
        gradhive.testing.Cluster,
        lambda path: gradhive.rendezvous.join(2, job_dir=path),
    ]:
        with pytest.raises(gradhive.Error, match="drops a slash"):
            use(Path(url))
