from html.parser import HTMLParser

import pytest

from ctxunits.pipelines.quality.report.charts import Chart
from ctxunits.pipelines.quality.report.pages import JudgedDay, day_page, index_page
from ctxunits.schemas.tables import REJECTED
from tests.pipelines.quality.days import judge, make_config, make_day, week_before

MARKUP = '<b id="x">tea & "cake"</b> {{ 1 }}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.attributes = "", [], []
        self.feed(html[html.index("<body>") :])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def judged(day, earlier=None, override=None):
    return JudgedDay(day, judge(day, earlier, override))


def page_of(day, rejected=()):
    return Page(day_page(day, make_config(), [5, 0, 3, 1, 9], rejected))


def test_the_verdict_and_its_cause_come_first():
    page = page_of(judged(make_day(requests=700), week_before()))
    order = ["stopped", "requests are 23% of the usual number", "Ledger", "click by position"]
    order += ["items shown", "units of history", "delay", "Domains", "Features", "Heaviest users"]
    assert sorted(order, key=page.text.index) == order
    assert page.tags.count("svg") == 7


def test_log_text_stays_text_and_nothing_is_loaded():
    day = judged(make_day(rate=0, domains=[MARKUP, "搜索"]), override=MARKUP)
    row = dict.fromkeys(REJECTED.names, MARKUP) | {"time": 2**62}
    for page in page_of(day, [row]), Page(index_page([day], make_config())):
        assert MARKUP in page.text
        assert "搜索" in page.text
        assert not {"id", "src", "style"} & {name for name, _ in page.attributes}
        links = {value for name, value in page.attributes if name == "href"}
        assert links <= {"index.html", "2026-03-10.html"}


@pytest.mark.parametrize("requests", [0, 1])
def test_a_day_with_next_to_nothing_has_a_page(requests):
    day = judged(make_day(requests=requests))
    assert f"{requests} requests" in Page(day_page(day, make_config(), [], [])).text
    assert "2026-03-10" in Page(index_page([day], make_config())).text


def test_small_domains_share_a_series():
    assert "10 other domains" in page_of(judged(make_day(domains=list("abcdefghijklmno")))).text


def test_bars_stack_up_to_a_round_top():
    chart = Chart("", ["a", "b"], {"low": [10, None], "high": [30, 20]})
    (low,), (high, alone) = chart.marks()
    assert [text for _, text in chart.grid()] == ["0", "10", "20", "30", "40"]
    assert (high.y, high.y + high.height) == (Chart.TOP, low.y)
    assert alone.height == 2 * low.height


def test_the_page_says_which_hours_are_uncovered_and_how_old_each_table_is():
    day = make_day()
    day.metrics["uncovered"] = {"click": {"9": 0.5, "10": 1, "21": 1}}
    day.metrics["table_age"] = {"catalogue": {"": 19.0}}
    text = page_of(judged(day, week_before())).text
    assert "the logs of click miss 2.5 hours, whose labels are masked" in text
    assert "09:00–11:00, 21:00–22:00" in text
    assert "catalogue is 19 days old" in text
    assert "Compared with 2026-03-03" in text
