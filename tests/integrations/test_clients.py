"""Triton's client and KServe's get from `gradhive serve` the scores of `predict`."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import ONLY_LOOPBACK, run

import gradhive


@pytest.mark.parametrize(("client", "ways"), [("tritonclient", 3), ("kserve", 5)])
def test_a_real_client_gets_the_scores_of_predict(client, ways):
    records = [
        dict(user=f"u{n % 7}", item=n % 11, seen=[n % 3, n % 5], x=n % 13 / 13, label=n % 2)
        for n in range(300)
    ]
    features = dict(sparse_features="user,item,seen", dense_features="x")
    model = dict(model_def="two_tower", model_params={"item": "item"}, job_dir="job", quiet=True)
    job = gradhive.train(training_data=pd.DataFrame(records), **features, **model)
    asked = dict(user="u3", seen=[[1, 2, 99]] * 3, item=[4, 5, 999], x=[0.5, None, 0.25])
    expected = job.load().predict(pd.DataFrame(asked))["probability"].tolist()

    python = Path(sys.prefix).parent / client / "bin/python"
    script = Path(__file__).with_name("serving_client.py")
    found = json.loads(run(*ONLY_LOOPBACK, python, script, client, "job").stdout)
    assert len(found) == ways
    for way, scores in found.items():
        assert scores == pytest.approx(expected, abs=1e-6), way
