"""Models that recommend items, against metrics and searches that know nothing of gradhive."""

import gzip
import json
import os
from pathlib import Path

import faiss
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, ZOO, export, run
from events import COLUMNS, make_log, most_popular, ranking_metrics, split_last
from serving import serving

import gradhive
from gradhive.testing import Cluster

LOG = make_log()
PAST, LAST = split_last(LOG)
SASREC = dict(model_def="sasrec", model_params=COLUMNS | dict(dim=32), quiet=True)
TWO_TOWER = dict(model_def="two_tower", model_params=dict(user="user", item="item"), quiet=True)
FLAGS = ["--model-def=sasrec", "--model-params=user=user,item=item,time=time,dim=16"]
RECOMMEND = "/v1/models/model:recommend"


@pytest.fixture(scope="module")
def sasrec(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return gradhive.train(job_dir=folder, training_data=LOG, hold_out_last=1, **SASREC)


def assert_metrics_are_those_of_the_lists(job, past=PAST, last=LAST):
    found = ranking_metrics(job.load().recommend(past), last)
    assert found == pytest.approx({name: job.metrics[name] for name in found}, abs=1e-9)
    return found["ndcg@10"]


def assert_faiss_agrees(model, past):
    items, users = model.item_vectors().to_pandas(), model.user_vectors(past)
    index = faiss.IndexFlatIP(len(items["vector"][0]))
    index.add(np.stack(items["vector"]))
    scores, places = index.search(np.stack(users["vector"]), 10)
    lists = model.recommend(past, include_seen=True)
    assert (lists["user"].to_numpy().reshape(-1, 10)[:, 0] == users["user"]).all()
    np.testing.assert_allclose(lists["score"], scores.ravel(), atol=1e-4)
    # Two programs may round two scores that are all but equal into either order.
    differs = lists["item"].to_numpy() != items["item"].to_numpy()[places.ravel()]
    print(f"{differs.sum()} of {len(differs)} places differ from FAISS's")
    assert differs.mean() < 1e-3


def test_sasrec_learns_the_order_and_reports_the_metrics_of_its_lists(sasrec):
    assert assert_metrics_are_those_of_the_lists(sasrec) > 0.5
    lists = sasrec.load().recommend(PAST)
    assert list(lists) == ["user", "item", "rank", "score"] and lists.merge(PAST).empty
    assert_faiss_agrees(sasrec.load(), PAST)


def test_the_metrics_are_the_same_on_any_number_of_workers(sasrec):
    for workers in (1, 3):
        flags = dict(hold_out_last=1, num_workers=workers, metrics=["ndcg@10", "hit@10", "hit@3"])
        found = sasrec.load().evaluate(LOG, **flags).metrics
        assert found["ndcg@10"] == pytest.approx(sasrec.metrics["ndcg@10"], abs=1e-12)
        assert found["hit@3"] == ranking_metrics(sasrec.load().recommend(PAST), LAST, 3)["hit@3"]


def test_held_out_events_and_the_spelling_of_a_log_change_no_weight():
    short = SASREC | dict(num_epochs=2, export="last")
    plain = gradhive.train(job_dir="plain", training_data=PAST, **short).load()
    dated = LOG.assign(time=pd.to_datetime(LOG["time"], unit="s")).sample(frac=1, random_state=0)
    dated.rename(columns=str.upper).to_csv("log.csv", sep=";", index=False)
    held = gradhive.train(job_dir="held", training_data="log.csv", hold_out_last=1, **short).load()
    for name, values in plain.state_dict().items():
        assert values.equal(held.state_dict()[name]), name


def test_sasrec_keeps_its_bits_whichever_process_is_killed():
    LOG.to_csv("log.csv", index=False)
    args = [*FLAGS, "--training-data=log.csv", "--hold-out-last=1", "--num-epochs=12"]
    args += ["--grads-to-wait=2", "--minibatch-size=16", "--checkpoint-steps=20"]
    with Cluster(args) as cluster:
        calm = cluster.wait()
    assert calm.exit_code == 0, calm.cause
    with Cluster(args, workers=2, servers=2) as cluster:
        for version, role in [(10, "worker-0"), (30, "ps-1"), (50, "master")]:
            cluster.wait_for_version(version)
            cluster.restart(role)
        rough = cluster.wait()
    assert rough.recoveries and rough.export == calm.export and rough.metrics == calm.metrics


@pytest.mark.parametrize("negatives", [0, 64])
def test_two_towers_need_no_label_and_beat_popularity(negatives):
    keys = TWO_TOWER | dict(model_params=dict(user="user", item="item", negatives=negatives))
    job = gradhive.train(training_data=PAST, validation_data=LAST, monitor="hit@10", **keys)
    popular = ranking_metrics(most_popular(PAST), LAST)["ndcg@10"]
    assert assert_metrics_are_those_of_the_lists(job) > 3 * popular
    assert_faiss_agrees(job.load(), PAST)


@pytest.mark.parametrize("model", ["Towers", "NextItem"])
def test_a_plugins_softmax_is_the_formulas_and_its_model_recommends(model):
    events = COLUMNS if model == "NextItem" else dict(user="user", item="item")
    keys = dict(model_zoo=ZOO, model_def=f"retrieval.{model}", events=events, quiet=True)
    job = gradhive.train(training_data=PAST, validation_data=LAST, num_workers=1, **keys)
    popular = ranking_metrics(most_popular(PAST), LAST)["ndcg@10"]
    assert assert_metrics_are_those_of_the_lists(job) > 3 * popular
    if model == "Towers":
        counts = PAST["item"].value_counts()
        users, items = (job.load().rows(name, LAST[name]) for name in ("user", "item"))
        distinct = LAST["item"].unique()
        chances = 1 - (1 - counts[distinct].to_numpy() / len(PAST)) ** len(LAST)
        others = np.exp(users @ job.load().rows("item", distinct).T) / chances
        others[LAST["item"].to_numpy()[:, None] == distinct] = 0
        expected = np.log1p(others.sum(1) / np.exp((users * items).sum(1))).mean()
        found = job.load().evaluate(LAST, minibatch_size=len(LAST)).metrics["loss"]
        assert found == pytest.approx(expected, rel=1e-4)


def test_the_built_in_softmax_takes_the_steps_that_autograd_takes():
    """Rust works out the gradient by hand, and Python leaves it to autograd."""
    keys = dict(training_data=PAST, optimizer="sgd(lr=0.5)", num_workers=1, quiet=True)
    start = gradhive.train(job_dir="start", max_steps=1, **keys | TWO_TOWER)
    keys |= dict(max_steps=5, checkpoint_dir_for_init=start.job_dir)
    rust = gradhive.train(job_dir="rust", **keys | TWO_TOWER).load()
    twin = dict(model_zoo=ZOO, model_def="retrieval.TwoTower", events=TWO_TOWER["model_params"])
    python = gradhive.train(job_dir="python", **keys, **twin).load()
    before, after = start.load().table("embedding")[1], rust.table("embedding")[1]
    assert len(after) > len(before)
    np.testing.assert_allclose(python.table("embedding")[1], after, atol=1e-4)


def test_a_user_with_no_history_gets_the_most_popular_items(sasrec):
    found = sasrec.load().recommend(pd.DataFrame({"user": ["nobody"]}), top=5)
    counts = PAST["item"].value_counts()
    assert counts[found["item"]].tolist() == counts[:5].tolist()
    np.testing.assert_allclose(found["score"], counts[:5] / len(PAST), rtol=1e-6)


def test_a_server_recommends_what_the_command_writes(sasrec):
    users = pd.DataFrame({"user": ["u3", "nobody", "u7"]})
    expected = sasrec.load().recommend(users, top=4)
    with serving(sasrec.job_dir) as server:
        status, reply = server.ask(RECOMMEND, {"instances": users.to_dict("records"), "top": 4})
        assert status == 200, reply
        found = pd.DataFrame(sum(reply["recommendations"], []))
        assert found["item"].tolist() == expected["item"].tolist()
        np.testing.assert_allclose(found["score"], expected["score"], atol=1e-5)

        visitor = {"user": "nobody", "history": [1010, 1012]}
        [best] = server.ask(RECOMMEND, {"instances": [visitor], "top": 3})[1]["recommendations"]
        assert {own["item"] for own in best} <= set(range(1013, 1018))
        for wrong in ({"top": 0}, {"top": -1}, {"instances": [{"usr": "u3"}]}, {"k": 3}):
            assert server.ask(RECOMMEND, {"instances": [{"user": "u3"}]} | wrong)[0] == 400


def refusal(*flags):
    return run("gradhive", "train", *flags, code=2).stderr


def test_a_bad_log_or_catalogue_is_refused_with_its_file_and_row():
    Path("gap.csv").write_text("user,item,time\na,1,5\na,2,\na,3,7\n")
    said = refusal(*FLAGS, "--training-data=gap.csv")
    assert "gap.csv:3" in said and "time" in said
    Path("log.csv").write_text("user,item,time\na,1,5\na,2,6\na,3,7\nb,3,1\nb,1,2\nb,2,3\n")
    held = [*FLAGS, "--training-data=log.csv", "--hold-out-last=1", "--candidates=items.csv"]
    Path("items.csv").write_text("item\n1\n2\n")
    said = refusal(*held)
    assert "log.csv:4: the item `3` is not in --candidates" in said


def test_a_split_by_time_leaves_only_trained_events_out_of_the_ranking():
    keys = TWO_TOWER | dict(sparse_features="user,item", num_epochs=2)
    split = gradhive.train(training_data=LOG, validation_split=0.2, split_by="time", **keys)
    later = LOG.nlargest(len(LOG) - split.summary["records_trained"] // 2, "time")
    every = split.load().recommend(later[["user"]], include_seen=True, top=120)
    unseen = every[every.merge(LOG.drop(later.index), how="left")["time"].isna()]
    found = ranking_metrics(unseen.assign(rank=unseen.groupby("user").cumcount() + 1), later)
    assert found == pytest.approx({name: split.metrics[name] for name in found}, abs=1e-9)


def test_a_feature_of_the_item_is_not_taken_for_the_users():
    shop = PAST.assign(
        kind=PAST["item"].map("k{}".format).str[-1] + "x", land=PAST["user"].str[-1] + "x"
    )
    with pytest.raises(gradhive.Error, match="as features of the user, `kind` would give away"):
        gradhive.train(training_data=shop, **TWO_TOWER)
    keys = TWO_TOWER | dict(model_params=dict(user="user", item=["kind", "item"]), num_epochs=1)
    assert gradhive.train(training_data=shop, **keys).load().schema.retrieval.item == "item"


def test_a_warm_start_joins_new_events_by_the_times_of_the_first_job(sasrec):
    keys = SASREC | dict(checkpoint_dir_for_init=sasrec.job_dir, num_epochs=1)
    with pytest.raises(gradhive.Error, match="write times as its training data did"):
        gradhive.train(training_data=LAST.assign(time=LAST["time"] * 1000), **keys)
    with pytest.raises(gradhive.Error, match="no event that the warm start's source hasn't"):
        gradhive.train(training_data=PAST, hold_out_last=1, **keys)
    new, whole = (gradhive.train(training_data=own, **keys).load() for own in (LAST, LOG))
    assert new.recommend(LAST[["user"]]).merge(LOG).empty
    assert set(new.item_vectors()["item"]) == set(whole.item_vectors()["item"])


def test_later_dates_are_read_in_the_order_that_training_saw():
    Path("log.csv").write_text("user,item,time\na,1,13/04/2024\na,2,14/04/2024\na,1,15/04/2024\n")
    said = run(
        "gradhive", "train", *FLAGS, "--training-data=log.csv", "--hold-out-last=1", "--job-dir=job"
    ).stderr
    assert "1 of the 1 events to evaluate on count as misses, since their users" in said
    Path("new.csv").write_text("user,item,time\na,2,01/05/2024\nb,1,01/05/2024\n")
    assert gradhive.load("job").evaluate("new.csv", hold_out_last=1).records == 1


def test_a_job_that_chose_its_epochs_can_be_made_longer_but_not_shorter():
    keys = TWO_TOWER | dict(training_data=PAST[:500], job_dir="job")
    steps = gradhive.train(**keys).summary["model_version"]
    with pytest.raises(gradhive.Error, match="num_epochs was 10 and is now 2"):
        gradhive.train(num_epochs=2, **keys)
    assert gradhive.train(num_epochs=20, **keys).summary["model_version"] == 2 * steps


def test_a_table_starts_from_pretrained_rows_and_stays_frozen_at_any_rate():
    rng = np.random.default_rng(0)
    vectors = pd.DataFrame(rng.normal(size=(130, 8)).astype("f"), columns=list("abcdefgh"))
    vectors.insert(0, "item", range(1000, 1130))
    vectors.to_csv("vectors.csv", index=False)
    keys = SASREC | dict(training_data=LOG, model_params=COLUMNS | dict(dim=8), num_epochs=1)
    for frozen in (True, False):
        tables = {"embedding": dict(init_from="vectors.csv", frozen=frozen)}
        job = gradhive.train(job_dir=f"{frozen}", tables=tables, learning_rate=0.01, **keys)
        values, rows = job.load().table("embedding")
        assert values.tolist() == list(range(1000, 1130))
        # The last ten have no events.
        is_kept = (rows == vectors.to_numpy("f")[:, 1:]).all(1)
        assert is_kept.tolist() == [frozen] * 120 + [True] * 10

    for wrong, words in [
        (vectors.drop(columns="h"), r"vectors.csv:2.* 7 numbers"),
        (pd.concat([vectors, vectors[3:4]]), r"vectors.csv:132.*1003.*vectors.csv:5"),
    ]:
        wrong.to_csv("vectors.csv", index=False)
        with pytest.raises(gradhive.Error, match=words):
            gradhive.train(tables=tables, **keys)
    tables["embedding"]["frozen"] = True
    with pytest.raises(gradhive.Error, match="`user`, which would always read as zeros"):
        gradhive.train(training_data=PAST, tables=tables, **TWO_TOWER)


def test_a_feature_that_keeps_its_values_gives_them_with_its_rows():
    clicks = PAST.assign(label=PAST["item"] % 2)
    keys = dict(sparse_features="user,item", features={"user": {"keep_values": True}}, quiet=True)
    model = gradhive.train(model_def="dlrm", training_data=clicks, **keys).load()
    values, rows = model.table("embedding", feature="user")
    assert values.tolist() == sorted(PAST["user"].unique())
    assert (rows == model.rows("user", values.tolist(), table="embedding")).all()
    with pytest.raises(gradhive.Error, match="keep_values"):
        model.table("embedding", feature="item")


def test_default_deepfm_beats_the_mean_ratings_where_most_users_are_new():
    rng, count = np.random.default_rng(0), 40_000
    time = np.arange(count)
    users, items = (
        time // 80 + rng.integers(0, 30, count),
        (300 * rng.random(count) ** 2).astype(int),
    )
    logits = rng.normal(size=600)[users] + rng.normal(size=300)[items]
    liked = (rng.random(count) < 1 / (1 + np.exp(-logits))).astype(int)
    log = pd.DataFrame(dict(user_id=users, item_id=items, timestamp=time + 10**9, label=liked))
    past, later = log[:32_000], log[32_000:]
    model = gradhive.train(model_def="deepfm", training_data=past, quiet=True).load()
    assert not model.schema.dense and model.schema.sparse_names == ["user_id", "item_id"]

    def logloss(said):
        return -np.log(np.where(later["label"], said, 1 - said)).mean()

    mean = past["label"].mean()
    means = [later[own].map(past.groupby(own)["label"].mean()) for own in ("user_id", "item_id")]
    said = model.predict(later)["probability"]
    assert logloss(said) < logloss(sum(own.fillna(mean) for own in means) / 2)
    assert said.mean() == pytest.approx(later["label"].mean(), rel=0.1)


def test_a_stored_recommender_gives_the_lists_that_it_gave_when_it_was_written():
    stored = ROOT / "tests/stored/retrieval-1"
    expected = pd.read_csv(stored / "recommended.csv")
    model = gradhive.load(stored)
    found = model.recommend(expected[["user"]].drop_duplicates(), top=3)
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-4)
    assert model.table("embedding")[0][0] == 1000 and len(export(stored)) == 6


@pytest.mark.scores
def test_the_scores_on_amazon_beauty():
    source = ROOT.parent / "shared/data/beauty"
    if not source.exists() and "GRADHIVE_REQUIRE_DATA" not in os.environ:
        pytest.skip(f"{source} is missing")
    with gzip.open(source / "sequences.txt.gz", "rt") as lines:
        rows = [
            (user, item, time)
            for user, *items in (map(int, line.split()) for line in lines)
            for time, item in enumerate(items)
        ]
    past, last = split_last(pd.DataFrame(rows, columns=list(COLUMNS)))
    training, validation = split_last(past)
    found = {"popularity": ranking_metrics(most_popular(past), last)}
    for name, keys in [("sasrec", dict(model_params=COLUMNS)), ("two_tower", TWO_TOWER)]:
        keys = dict(model_def=name, job_dir=name, quiet=True) | keys
        model = gradhive.train(training_data=training, validation_data=validation, **keys).load()
        found[name] = ranking_metrics(model.recommend(past), last)
        assert_faiss_agrees(model, past)
    print(json.dumps(found))
    assert found["sasrec"]["ndcg@10"] >= 0.0525
    assert found["two_tower"]["ndcg@10"] >= 3 * found["popularity"]["ndcg@10"]
