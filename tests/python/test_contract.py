"""What a Python model may do, and the promises that hold for it."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ZOO, export, run
from safetensors.torch import load_file

import gradhive
from gradhive.testing import Cluster


def train(args, name):
    run("gradhive", "train", *args, f"--job-dir={name}")
    return gradhive.load(name)


def test_every_kind_of_state_gives_the_same_bits_on_any_cluster(job):
    args = job("models.Everything", "--num-epochs=3", "--grads-to-wait=3", "--export=last")
    state = train(args, "calm").state_dict()
    args = [arg for arg in args if not arg.startswith("--num-workers")]
    with Cluster(args, workers=2, servers=3) as cluster:
        cluster.wait_for_version(45)
        cluster.restart("ps-2")
        rough = cluster.wait()
    assert rough.recoveries and rough.export == export("calm")

    assert torch.equal(state["first.weight"], state["second.weight"])
    assert torch.equal(state["frozen.weight"], torch.eye(48))
    assert state["third"] == torch.tensor(1 / 3) and state["flags"].tolist() == [1, 0]
    steps = pytest.approx(rough.model_version, abs=0.01)
    assert state["replaced"] == steps and state["norm.num_batches_tracked"] == steps
    assert state["norm.running_mean"].any() and "local" not in state
    assert load_file("calm/model/dense-00000.safetensors").keys() == state.keys()


def test_a_dense_model_has_the_same_bits_by_allreduce(job):
    args = job("models.Dense", "--grads-to-wait=2")
    train(args, "servers")
    args = [arg for arg in args if not arg.startswith("--num-workers")]
    train([*args, "--distribution-strategy=allreduce", "--num-ps-pods=0", "--min-workers=2"], "own")
    assert export("own") == export("servers")


def test_a_compiled_model_keeps_its_names_and_its_bits(job):
    args = job("models.Compiled", "--grads-to-wait=2", "--minibatch-size=96")
    assert train(args, "one").state_dict().keys() == {"head.1.weight", "head.1.bias"}
    args = [arg for arg in args if not arg.startswith("--num-workers")]
    train([*args, "--min-workers=2"], "two")
    assert export("one") == export("two")


def test_threads_add_gradients_in_one_order(job):
    for name in ("one", "two"):
        train(job("models.Indexed", "--worker-threads=2", "--max-steps=20"), name)
    assert export("one") == export("two")


@pytest.mark.parametrize("features", ["user_id,item_id", "user_id,item_id,history"])
def test_a_python_model_learns_what_its_rust_twin_does(template, features):
    common = dict(
        training_data=template / "data/train.csv",
        label="clicked",
        dense_features="price",
        sparse_features=features,
        features={"history": {"separator": "|"}} if "history" in features else {},
        model_params={"hidden": []},
        optimizer="sgd(lr=0.5)",
        minibatch_size=32,
    )
    start = gradhive.train(model_def="deepfm", max_steps=1, **common)
    common["checkpoint_dir_for_init"] = start.job_dir
    rust = gradhive.train(model_def="deepfm", **common).load()
    python = gradhive.train(model_zoo=ZOO, model_def="models.Twin", **common).load()
    torch.testing.assert_close(python.state_dict(), rust.state_dict(), atol=1e-5, rtol=0)
    np.testing.assert_allclose(python.table("embedding")[1], rust.table("embedding")[1], atol=1e-5)
    assert np.abs(rust.table("embedding")[1]).max() > 0.05


def test_own_metrics_are_whole_across_tasks_and_flags_pick_losses_and_sets(job, template):
    many = pd.concat([pd.read_csv(template / f"data/{name}.csv") for name in ("train", "test")])
    many.to_csv("many.csv", index=False)
    model = train(job("models.Measured", "--loss=squared", "--validation-data=many.csv"), "job")
    reported = json.loads(open("job/summary.json").read())["metrics"]
    said, truth = model.predict(many)["probability"].to_numpy(), many["clicked"].to_numpy()
    f1 = 2 * ((said > 0.5) & (truth == 1)).sum() / ((said > 0.5).sum() + truth.sum())
    assert reported.keys() == {"auc", "logloss", "accuracy", "f1", "said", "loss"}
    expected = {"f1": f1, "said": said.mean(), "loss": np.square(said - truth).mean()}
    assert {name: reported[name] for name in expected} == pytest.approx(expected, abs=1e-6)

    flags = ["--validation-data=many.csv", "--eval-metrics-fn=brief", "--loss=loss", "--json"]
    again = json.loads(run("gradhive", "evaluate", "--model=job", *flags).stdout)["metrics"]
    assert again == pytest.approx({"f1": reported["f1"], "loss": reported["logloss"]})


def test_a_data_reader_gives_what_the_same_records_in_a_table_do(job, template):
    table = pd.read_csv(template / "data/test.csv").drop(columns="history")
    lines = (" ".join(f"{k}={v}" for k, v in row.items()) for row in table.to_dict("records"))
    open("clicks.log", "w").write("\n".join(lines))
    # The reader's first process is killed.
    open("clicks.fuse", "w").close()
    data = ["--training-data=clicks.log", "--validation-data=", "--data-reader=models.read_pairs"]
    model = train(job("models.Base", *data), "job")
    shutil.move("clicks.log", "later.log")
    from_table = model.predict(table.assign(history=table["item_id"]))["probability"]
    np.testing.assert_allclose(model.predict("later.log")["probability"], from_table, atol=1e-6)
    assert from_table.std() > 0.01


def test_a_plugin_keeps_its_weights_wherever_it_puts_a_new_feature(template):
    table = pd.read_csv(template / "data/train.csv").assign(age=lambda rows: rows.index % 50 / 7)
    common = dict(training_data=table, label="clicked", model_zoo=ZOO, model_def="models.Mixed")
    first = gradhive.train(dense_features="price", sparse_features="item_id", **common)
    second = gradhive.train(
        dense_features="age,price",
        sparse_features="user_id,item_id",
        checkpoint_dir_for_init=first.job_dir,
        allow_partial_init=True,
        optimizer="sgd(lr=0)",
        max_steps=1,
        **common,
    )
    before, after = first.load().state_dict(), second.load().state_dict()
    price, item = before["layers.0.weight"].split([1, 4], 1)
    expected = torch.cat([price, torch.zeros(8, 1), item, torch.zeros(8, 4)], 1)
    assert torch.equal(after["layers.0.weight"], expected)
    assert after["norm.weight"].tolist() == [before["norm.weight"].item(), 1]
    assert after["norm.bias"].tolist() == [before["norm.bias"].item(), 0]


@pytest.mark.parametrize(
    ("through", "dense", "sparse", "sources"),
    [
        (
            "norm",
            "age,price,day",
            "user_id,item_id",
            [0, 1, None, 2, 3, 4, 5, None, None, None, None],
        ),
        ("sigmoid", "age,price,day", "item_id", [0, 1, None, 2, 3, 4, 5]),
        ("norm+dropout", "age,price,day", "item_id", [0, 1, None, 2, 3, 4, 5]),
        ("norm+gelu", "price,day", "item_id", [0, None, 2, 3, 4, 5]),
    ],
)
def test_weights_behind_a_layer_norm_or_an_activation_are_kept(
    template, through, dense, sparse, sources
):
    table = pd.read_csv(template / "data/train.csv")
    table = table.assign(age=table.index % 50 / 7, day=table.index % 31 / 3)
    common = dict(training_data=table, label="clicked", model_zoo=ZOO, model_def="models.Behind")
    common["model_params"] = {"through": through}
    first = gradhive.train(dense_features="price,age", sparse_features="item_id", **common)
    second = gradhive.train(
        dense_features=dense,
        sparse_features=sparse,
        checkpoint_dir_for_init=first.job_dir,
        allow_partial_init=True,
        optimizer="sgd(lr=0)",
        max_steps=1,
        **common,
    )
    before, after = first.load().state_dict(), second.load().state_dict()
    for name, kept in [("deep.0.weight", []), ("head.weight", range(6, 306))]:
        old = before[name].T
        columns = [0 * old[0] if at is None else old[at] for at in [*sources, *kept]]
        assert torch.equal(after[name].T, torch.stack(columns)), name
    assert torch.equal(after["deep.0.bias"], before["deep.0.bias"])


def test_hidden_units_behind_a_new_feature_keep_their_weights(template):
    table = pd.read_csv(template / "data/train.csv")
    table = table.assign(shop=table.index % 7, day=table.index % 31)
    common = dict(training_data=table, label="clicked", model_zoo=ZOO, model_def="models.Towers")
    first = gradhive.train(sparse_features="user_id,shop,item_id", **common)
    second = gradhive.train(
        sparse_features="user_id,shop,item_id,day",
        checkpoint_dir_for_init=first.job_dir,
        allow_partial_init=True,
        optimizer="sgd(lr=0)",
        max_steps=1,
        **common,
    )
    expected, after = first.load().state_dict(), second.load().state_dict()
    expected["towers.2.weight"] = torch.cat([expected["towers.2.weight"], torch.zeros(8, 4)], 1)
    torch.testing.assert_close(after, expected, rtol=0, atol=0)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_large_label_is_scaled_once_and_an_export_says_how(by_hand):
    sizes = np.random.default_rng(0).uniform(-1, 1, 2000)
    table = pd.DataFrame({"size": sizes, "label": 3e5 + 1e5 * sizes})
    job = gradhive.train(
        training_data=table,
        validation_data=table,
        model_zoo=ZOO,
        model_def="models.Prices",
        model_params={"by_hand": by_hand},
        minibatch_size=20,
    )
    assert job.metrics["mae"] < 1000
    assert job.metrics["error"] == pytest.approx(job.metrics["mae"], abs=0.1)
    model = job.load()
    assert model.standard_units != by_hand
    mean, deviation = model.schema.label.scale if model.standard_units else (3e5, 1e5)
    # At the mean size, the output is the bias.
    output = model.state_dict()["layer.bias"].item()
    assert output * deviation + mean == pytest.approx(table["label"].mean(), abs=1000)
