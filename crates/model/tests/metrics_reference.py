"""Write metrics_reference.json: scikit-learn's metrics on seeded predictions."""

import json
from pathlib import Path

import numpy as np
import sklearn
from sklearn import metrics

rng = np.random.default_rng(0)
RECORDS = 120


def draws(*shape):
    # Eighths give ties, and are exact in float32.
    return np.round(rng.normal(size=shape) * 8) / 8


def errors(truth, predicted, weights):
    return {
        "mae": metrics.mean_absolute_error(truth, predicted, sample_weight=weights),
        "rmse": metrics.root_mean_squared_error(truth, predicted, sample_weight=weights),
    }


def classes(truth, probabilities, weights):
    return {
        "accuracy": metrics.accuracy_score(truth, probabilities.argmax(1), sample_weight=weights),
        "logloss": metrics.log_loss(truth, probabilities, sample_weight=weights),
    }


def case(kind, weights):
    predictions = draws(RECORDS, 4 if kind == "multiclass" else 1)
    if kind == "binary":
        positive = 1 / (1 + np.exp(-predictions[:, 0]))
        truth = (rng.random(RECORDS) < positive).astype(int)
        expected = classes(truth, np.stack([1 - positive, positive], 1), weights)
        expected |= errors(truth, positive, weights)
        expected["auc"] = metrics.roc_auc_score(truth, positive, sample_weight=weights)
    elif kind == "multiclass":
        truth = (predictions + draws(RECORDS, 4)).argmax(1)
        softmax = np.exp(predictions) / np.exp(predictions).sum(1, keepdims=True)
        expected = classes(truth, softmax, weights)
    else:
        truth = draws(RECORDS)
        expected = errors(truth, predictions[:, 0], weights)
    return {
        "kind": kind,
        "predictions": predictions.ravel().tolist(),
        "truth": truth.tolist(),
        "weights": None if weights is None else weights.tolist(),
        "expected": expected,
    }


kinds = ("binary", "multiclass", "regression")
cases = [case(kind, weights) for kind in kinds for weights in (None, abs(draws(RECORDS)))]
reference = {"scikit-learn": sklearn.__version__, "cases": cases}
Path(__file__).with_suffix(".json").write_text(json.dumps(reference) + "\n")
