"""With default settings, ordinary data gives as good a model as carefully prepared data does."""

import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import gradhive

JOBS = (f"job-{number}" for number in itertools.count())


def clicks(rows, seed):
    taste, random = np.random.default_rng(0).normal(size=300), np.random.default_rng(seed)
    user, item = random.integers(200, size=rows), random.integers(100, size=rows)
    price, age = random.normal(size=(2, rows)).round(3)
    chance = 1 / (1 + np.exp(-(taste[user] + taste[200 + item] + price - age / 2)))
    label = (random.random(rows) < chance) * 1
    return pd.DataFrame(dict(user_id=user, item_id=item, price=price, age=age, label=label))


TRAIN, TEST = clicks(20_000, 1), clicks(4_000, 2)


def trained(data, model="deepfm"):
    gradhive.train(model_def=model, training_data=data, job_dir=(job := next(JOBS)))
    return gradhive.load(job)


def test_codes_offsets_sentinels_and_constants_cost_no_accuracy():
    def awkward(data, hour):
        data = data.rename(columns={"user_id": "C14", "item_id": "sku"})
        return data.assign(age=data.age + 2026010100, hour=hour)

    known = awkward(TRAIN.assign(price=TRAIN.price.where(TRAIN.index != 7, 2147483647)), 14102100)
    clean = trained(TRAIN).evaluate(TEST).metrics
    found = trained(known).evaluate(awkward(TEST, 14102200)).metrics
    assert clean["auc"] > 0.8 and found["auc"] > clean["auc"] - 0.01
    assert found["logloss"] < clean["logloss"] + 0.01


def test_prices_near_300_000_are_learnt_as_well_as_prices_near_3():
    def error(unit):
        known, new = (
            d.assign(label=unit * (3 + d.price / 2 + d.label / 10)) for d in (TRAIN, TEST)
        )
        return trained(known, "dnn").evaluate(new).metrics["rmse"] / unit

    small = error(1)
    assert small < 0.1 and error(100_000) == pytest.approx(small, abs=0.005)


def test_the_probability_is_that_of_click_and_classes_are_spelt_as_in_the_data():
    names = np.array(["U.S.", "Peru", "UK"])
    known = TRAIN.assign(label=TRAIN.label.map({1: "click", 0: "no_click"}))
    known["land"] = names[np.digitize(TRAIN.price, [-0.5, 0.5])]
    gradhive.train(model_def="mmoe", training_data=known, label="label,land", job_dir="job")
    found = gradhive.load("job").predict(TEST.drop(columns="label"))
    clicked = found["label/probability"].groupby(TEST.label).mean()
    assert clicked[1] > clicked[0] + 0.1 and set(found["land/prediction"]) == set(names)


def test_a_vector_of_spark_s_in_parquet_scores_as_its_numbers_do():
    arrays = np.maximum(np.c_[TEST.price, -TEST.price, TEST.age, -TEST.age], 0)
    sparse = [dict(type=0, size=4, indices=np.flatnonzero(a), values=a[a > 0]) for a in arrays]
    mixed = [own if n % 3 else dict(type=1, values=arrays[n]) for n, own in enumerate(sparse)]
    pyarrow.parquet.write_table(pa.table({"features": mixed, "label": TEST.label}), "a.parquet")
    model = trained("a.parquet", "dnn")
    assert [feature.shape for feature in model.schema.dense] == [(4,)] and not model.schema.sparse
    assert model.predict("a.parquet") == model.predict({"features": arrays})


def test_value_id_takes_any_type_that_a_column_may_have():
    for values in ([36, 36.0, "36.0", np.int64(36)], [True, "true", 1], [None, float("nan")]):
        assert len({gradhive.value_id("x", value) for value in values}) == 1
    day = pd.Timestamp("2026-01-31")
    assert gradhive.value_id("x", day) == gradhive.value_id("x", "2026-01-31")
