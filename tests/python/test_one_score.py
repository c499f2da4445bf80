"""A record gets one score from `serve`, from Python's `predict` and from `gradhive predict`."""

import datetime
import json
import multiprocessing
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from conftest import run
from serving import FEATURES, INFER, RECORD, children, clicks, is_alive, serving, train, wait_until

import gradhive

ALL_LABELS = dict(label="click,kind,spend")
IMAGES = dict(label="kind", dense_features="image", sparse_features="", max_steps=2)
MODELS = {
    **dict.fromkeys(["lr", "wide_deep", "fm", "deepfm", "dcn_v2", "xdeepfm", "dlrm", "din"], {}),
    "dnn": dict(label="kind", model_params=dict(batch_norm=True, dropout=0.5)),
    "final_mlp": dict(label="spend"),
    "mmoe": ALL_LABELS,
    "two_tower": dict(model_params=dict(item="item")),
    "sasrec": dict(model_params=dict(user="user", item="item", time="x", dim=8), num_epochs=1),
    "cnn": IMAGES,
    "resnet": dict(IMAGES, model_params=dict(width=4)),
    "mobilenet_v2": dict(IMAGES, model_params=dict(multiplier=0.25)),
    "served.Touchy": {},
}
OUTPUTS = {
    "two_tower": ["user", "item"],
    "sasrec": ["user", "item"],
    "served.Touchy": ["twice", "pooled"],
}


def with_images(records):
    rng = np.random.default_rng(0)
    return [{**own, "image": rng.integers(256, size=(18, 18)).tolist()} for own in records]


def assert_agree(found, expected):
    assert sorted(found) == sorted(expected)
    for name, values in expected.items():
        if isinstance(values[0], str):
            assert list(found[name]) == values
        else:
            own = np.array(list(found[name])).reshape(np.shape(values))
            # A regression's values are in the tens, where float32 is no finer than this.
            np.testing.assert_allclose(own, values, atol=1e-6, rtol=5e-7, err_msg=name)


def tensor(name, values):
    if name in ("seen", "history"):
        values = [[*map(str, own or []), *[""] * 4][:4] for own in values]
    datatypes = {"user": "BYTES", "seen": "BYTES", "history": "BYTES", "x": "FP64"}
    datatype = datatypes.get(name, "INT64")
    return dict(name=name, datatype=datatype, shape=np.shape(values), data=values)


def test_the_list_has_every_built_in_model():
    assert set(run("gradhive", "zoo", "list").stdout.split()) == set(MODELS) - {"served.Touchy"}


@pytest.mark.parametrize("model", MODELS)
def test_every_model_scores_alike_with_unseen_ids_missing_values_and_lists(model):
    keys, outputs = MODELS[model], OUTPUTS.get(model, [])
    records = [{name: own[name] for name in RECORD} for own in clicks(40, seed=1, users=25)]
    for number, name in enumerate(RECORD):
        records[number][name] = records[9][name] = None
    if model == "sasrec":
        keys = keys | dict.fromkeys(["label", "dense_features", "sparse_features", "features"])
        records = [dict(user=own["user"], item=own["item"], history=own["seen"]) for own in records]
    if "max_steps" in keys:
        features = {"image": {"shape": [18, 18]}}
        Path("train.jsonl").write_text("\n".join(map(json.dumps, with_images(clicks(100)))))
        keys, records = (
            dict(keys, training_data="train.jsonl", features=features),
            with_images(records),
        )
    job = train("job", model, **keys)

    Path("new.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = [
        "--prediction-data=new.jsonl",
        "--output=out.parquet",
        f"--outputs={','.join(outputs)}",
    ]
    run("gradhive", "predict", "--model=job", *flags)
    expected = pyarrow.parquet.read_table("out.parquet").to_pydict()
    assert list(expected)[len(expected) - len(outputs) :] == outputs
    assert len(set(list(expected.values())[-1 - len(outputs)])) > 10

    loaded, table = job.load(), pa.Table.from_pylist(records)
    assert_agree(loaded.predict(table, outputs=outputs).to_pydict(), expected)
    assert_agree(loaded.predict(pd.DataFrame(records), outputs=outputs), expected)
    with serving("job") as server:
        assert "scored by itself" not in server.said()
        whole = server.predict(*records, outputs=outputs)
        assert whole["model_version"] == job.summary["model_version"]
        assert_agree(pd.DataFrame(whole["predictions"]), expected)
        with ThreadPoolExecutor(8) as threads:
            alone = threads.map(lambda own: server.predict(own, outputs=outputs), records)
            assert_agree(pd.DataFrame([own["predictions"][0] for own in alone]), expected)
        inputs = [tensor(name, [own[name] for own in records]) for name in records[0]]
        asked = [{"name": name} for name in expected]
        status, reply = server.ask(INFER, {"inputs": inputs, "outputs": asked})
        assert status == 200, reply
        assert_agree({own["name"]: own["data"] for own in reply["outputs"]}, expected)
        described = server.ask("/v2/models/model")[1]["outputs"]
        assert {own["name"] for own in described} == set(expected)


def test_a_users_columns_are_shared_by_the_candidates_and_a_checkpoint_scores_as_its_export():
    train("job", "deepfm")
    user = {"user": "u3", "seen": [1, 2, 99]}
    candidates = [{"item": item, "x": item / 50} for item in range(50)]
    with serving("job") as server, serving("job/checkpoints") as other:
        expected = server.predict(*({**user, **own} for own in candidates))
        assert server.predict(*candidates, context=user) == expected
        saved = other.predict(*candidates, context=user)
        assert all(saved[key] == expected[key] for key in ("predictions", "model_version"))
        inputs = [tensor(name, [value]) for name, value in user.items()]
        inputs += [tensor(name, [own[name] for own in candidates]) for name in candidates[0]]
        found = server.ask(INFER, {"inputs": inputs})[1]["outputs"][0]["data"]
        assert found == [own["probability"] for own in expected["predictions"]]


def test_each_type_of_arrows_scores_as_its_parquet_file_does():
    rng = random.Random(0)
    days = [datetime.datetime(2026, 1, 1 + rng.randrange(20)) for _ in range(200)]
    words, numbers = ([rng.choice([*all, None]) for _ in days] for all in ("abc", [1, 2, 3]))
    lists = [[word, "z"] for word in words]
    columns = {
        "large": pa.array(words, pa.large_string()),
        "view": pa.array(words, pa.string_view()),
        "bytes": pa.array(words, pa.large_binary()),
        "coded": pa.array(words).dictionary_encode(),
        "large_list": pa.array(lists, pa.large_list(pa.large_string())),
        "fixed_list": pa.array(lists, pa.list_(pa.string(), 2)),
        "second": pa.array(days, pa.timestamp("s", "Asia/Tokyo")),
        "date": pa.array(days).cast(pa.date64()),
        "written": pa.array([f"{day:%d/%m/%Y}" for day in days]),
        "wait": pa.array(numbers, pa.duration("s")),
        "money": pa.array([own and Decimal(own) / 4 for own in numbers]),
        "single": pa.array([own and own / 10 for own in numbers], pa.float32()),
        "outer": pa.array([{"inner": word} for word in words]),
        "part": pa.array(numbers),
    }
    table = pa.table({**columns, "label": [number % 2 for number in range(200)]})
    sparse = ",".join([*columns][:-2]) + ",outer.inner,crossed"
    features = {"crossed": {"cross": ["coded", "part"]}}
    keys = dict(model_def="lr", sparse_features=sparse, features=features, quiet=True)
    model = gradhive.train(training_data=table, dense_features="wait", **keys).load()

    month_first = pa.array([f"{day:%m/%d/%Y}" for day in days])
    table = table.set_column(table.column_names.index("written"), "written", month_first)
    pyarrow.parquet.write_table(table[3:], "table.parquet")
    found = model.predict(pa.concat_tables([table[3:50], table[50:50], table[50:]]))
    assert found.equals(model.predict("table.parquet"))
    assert found.equals(model.predict(table[3:], num_workers=2))
    assert not any(
        own["share"] for own in json.loads(found.schema.metadata[b"skew"])["unseen_ids"].values()
    )
    frame = table[3:].drop_columns("view").to_pandas().assign(view=words[3:])
    assert model.predict(frame)["probability"].tolist() == found["probability"].to_pylist()


def test_a_models_process_is_kept_replaced_and_never_shared_with_a_fork():
    before = set(children(os.getpid()))
    model, table = train("job", "deepfm", features=FEATURES).load(), pd.DataFrame(clicks(30, 2))
    expected = model.predict(table)["probability"].tolist()
    (scorer,) = set(children(os.getpid())) - before

    def one_by_one():
        rows = (table[row : row + 1] for row in range(len(table)))
        np.testing.assert_allclose(
            [model.predict(own).iat[0, 0] for own in rows], expected, atol=1e-6
        )

    fork = multiprocessing.get_context("fork").Process(target=one_by_one)
    fork.start()
    with ThreadPoolExecutor(2) as threads:
        [own.result() for own in [threads.submit(one_by_one) for _ in range(2)]]
    fork.join()
    assert fork.exitcode == 0 and set(children(os.getpid())) - before == {scorer}

    with pytest.raises(gradhive.Error, match="unknown output `user`; there are none"):
        model.predict(table, outputs="user")
    os.kill(scorer, signal.SIGKILL)
    one_by_one()
    (scorer,) = set(children(os.getpid())) - before
    model = None
    assert not is_alive(scorer)


def test_ctrl_c_ends_a_stuck_prediction_and_a_newer_export_is_taken():
    model, table = train("job").load(), pd.DataFrame([RECORD])
    first = model.predict(table)

    def interrupt():
        wait_until(Path("waiting").exists)
        os.kill(os.getpid(), signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with ThreadPoolExecutor(1) as threads, pytest.raises(KeyboardInterrupt):
        threads.submit(interrupt)
        model.predict(table.assign(x=1003))
    signal.signal(signal.SIGUSR1, earlier)
    assert model.predict(table).equals(first)
    newer = train("job", num_epochs=2).load().predict(table)
    assert model.predict(table).equals(newer) and not newer.equals(first)
