"""Lists that the tower holds whole, and the period that ends at midnight."""

from datetime import UTC, datetime, timedelta, timezone

from strongroom_tower.chart import PERIODS
from strongroom_tower.lists import page_of
from strongroom_tower.visit import Visit


def test_list_that_is_held_whole_is_paged_by_the_last_token_of_the_trail():
    found = [page_of(Visit(None, {"page": page}), "abcdef", 2) for page in ("", "2", "2.4")]
    assert found == [("ab", "2"), ("cd", "4"), ("ef", "")]


def test_today_is_the_day_in_utc():
    for now in (
        datetime(2027, 3, 1, tzinfo=UTC),
        datetime(2027, 3, 2, 8, 59, tzinfo=timezone(timedelta(hours=9))),
    ):
        assert PERIODS["today"].starts(now) == [
            datetime(2027, 3, 1, hour, tzinfo=UTC) for hour in range(24)
        ]
