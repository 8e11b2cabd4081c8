"""Streams of classifier outputs for the label-set benchmark."""

from typing import NamedTuple

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression


class ClassifierOutputs(NamedTuple):
    probabilities: np.ndarray
    labels: np.ndarray
    embeddings: np.ndarray

    def select_rows(self, start, stop):
        return ClassifierOutputs(*(column[start:stop] for column in self))


def run_classifier(path, training_count):
    """Fit a logistic model on the first `training_count` rows, and classify the others.

    The embeddings are the standardized features.
    """
    table = pl.read_parquet(path)
    labels = table["label"].to_numpy()
    features = table.drop("series", "time", "label").to_numpy()
    training_rows = slice(training_count)
    features = (features - features[training_rows].mean(0)) / features[training_rows].std(0)
    model = LogisticRegression(max_iter=1000).fit(features[training_rows], labels[training_rows])
    test_features = features[training_count:]
    return ClassifierOutputs(
        model.predict_proba(test_features), labels[training_count:], test_features
    )
