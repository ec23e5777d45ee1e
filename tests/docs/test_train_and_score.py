"""The guide to training and scoring, followed as it is written."""

import csv

import pytest

from tests import index
from tests.docs.walkthrough import follow_page
from tests.shared import downloaded_wheels


@pytest.mark.slow
def test_the_analyst_gets_scores_that_rank_the_fraudulent_accounts_first(tmp_path):
    with index.serving(downloaded_wheels()) as wheels:
        follow_page(
            "docs/guides/train-and-score.md", tmp_path, env={"UV_DEFAULT_INDEX": wheels.url}
        )
    with (tmp_path / "scores.csv").open() as scores, (tmp_path / "labels.csv").open() as labels:
        ranked = [row["account"] for row in csv.DictReader(scores)]
        fraudulent = {row["nodeid"] for row in csv.DictReader(labels) if row["isFraud"] == "1"}
    assert len(fraudulent.intersection(ranked[: len(fraudulent)])) > 0.9 * len(fraudulent)
    assert not (tmp_path / "model.txt").exists()
