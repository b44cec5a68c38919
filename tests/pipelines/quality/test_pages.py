import re
from dataclasses import replace
from datetime import timedelta
from html.parser import HTMLParser

import pytest

from ctxunits.pipelines.quality.baseline import JudgedDay
from ctxunits.pipelines.quality.report.charts import TOTAL, Chart
from ctxunits.pipelines.quality.report.pages import Pages
from ctxunits.pipelines.quality.report.profiles import Profile, day_charts, drift_chart
from ctxunits.pipelines.quality.report.trends import Trends
from ctxunits.schemas.config.quality import Checks
from ctxunits.schemas.tables import REJECTED
from tests.pipelines.quality.days import TODAY, accepted, judge, make_config, make_day, week_before

MARKUP = '<b id="x">tea & "cake"</b> {{ 1 }}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.attributes, self.rows = "", [], [], [[]]
        self.feed(html[html.index("<body>") :])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_endtag(self, tag):
        self.rows += [[]] * (tag == "tr")

    def handle_data(self, data):
        self.text += data
        self.rows[-1] += [" ".join(data.split())] * bool(data.strip())

    def row(self, check):
        """The text of the cells of a check's first row, without its name and meaning."""
        return next(row[2:] for row in self.rows if row[:1] == [check])


def lake_of(day, earlier=None, override=None, config=None):
    days = accepted(dict(sorted((earlier or {}).items())))
    return days | {day.day: JudgedDay(day, judge(day, earlier, override, config))}


def page_of(days, rejected=(), config=None):
    return Page(Pages(days, config or make_config()).day(TODAY, [5, 0, 3, 1, 9], rejected))


def index_of(days):
    return Page(Pages(days, make_config()).index())


@pytest.fixture(scope="module")
def week():
    return week_before()


def test_the_verdict_and_its_cause_come_first(week):
    page = page_of(lake_of(make_day(requests=700), week))
    order = ["stopped", "requests are 23% of the usual number", "Ledger", "click by position"]
    order += ["items shown", "units of history", "delay", "Domains", "Features", "Checks"]
    assert sorted(order, key=page.text.index) == order
    assert page.tags.count("svg") == 7


def test_every_check_is_listed_with_the_limits_that_it_was_judged_by(week):
    days = lake_of(make_day(requests=1800), week)
    page = page_of(days, config=make_config(quality={"checks": {"volume": {"warn": 0.1}}}))
    assert page.row("volume") == ["warns", "0.6", "3,000 requests", "< 0.7", "< 0.25"]
    assert page.row("requests") == ["passes", "1800", "3000", "< 1"]
    assert page.row("missing_rise") == ["passes", "price", "0", "0.0% missing", "> 0.1", "> 0.5"]
    listed = {row[0] for row in page.rows if row} & Checks.model_fields.keys()
    unmade = re.search(r"Not made.*: (.*)\.", page.text)[1].split(", ")
    assert sorted([*listed, *unmade]) == sorted(Checks.model_fields)


def test_the_user_s_own_checks_are_listed():
    def expect(what, severity="block", **kwargs):
        return {"type": f"expect_column_{what}", "kwargs": kwargs, "severity": severity}

    expectations = [
        expect("values_to_be_between", column="position", max_value=3, mostly=0.25),
        expect("max_to_be_between", "warn", column="position", min_value=1, max_value=5),
        expect("distinct_values_to_be_in_set", column="domain", value_set=["feed", MARKUP]),
    ]
    config, eve = make_config(quality={"expectations": expectations}), TODAY - timedelta(1)
    earlier = JudgedDay(make_day(eve), judge(make_day(eve), override="yes", config=config))
    verdict = replace(judge(make_day(), config=config), compared_with=(eve,))
    page = page_of({eve: earlier, TODAY: JudgedDay(make_day(), verdict)}, config=config)
    assert page.row("expectations.0") == ["passes", "position", "0.5", "0.5", "> 0.75"]
    assert page.row("expectations.1") == ["warns", "position", "6", "6", "< 1 or > 5"]
    assert page.row("expectations.2") == ["blocks", "domain", "–", "–", "if it fails"]
    assert MARKUP in page.text


def test_the_usual_line_is_the_median_and_counts_a_domain_that_has_gone():
    earlier = [Profile(make_day(requests=requests, hours=1)) for requests in (100, 900, 200)]
    today = Profile(make_day(requests=50, hours=1, domains=["feed"], rate=0))
    charts = {chart.title: chart for chart in day_charts(today, earlier, "click", [])}
    requests, rate = charts["Requests by hour"], charts["Rate of click by hour"]
    assert (requests.series["feed"][:2], requests.usual[TOTAL][:2]) == ([50, 0], [200, 0])
    assert rate.series["feed"][:2] == [0, None]
    assert rate.usual["feed"][:2] == [pytest.approx(0.1, abs=0.03), None]
    assert 'class="usual"' in rate.svg()


def test_only_a_drifting_feature_is_drawn_beside_the_earlier_days(week):
    text = page_of(lake_of(make_day(price=400), week)).text
    assert ("price, binned by value" in text, "device, binned" in text) == (True, False)


def test_a_number_s_bins_stand_in_order_of_value():
    today, earlier = make_day(requests=1), make_day(requests=1)
    minus, one = 256, 127  # A bin is the sign and the exponent of a float32.
    today.metrics["present"]["price"] = {str(minus + one + 2): 1, "0": 1, str(minus): 2}
    earlier.metrics["present"]["price"] = {str(one - 1): 3, str(minus + one): 1}
    chart = drift_chart("price", "numeric", today, [earlier])
    assert chart.labels == ["-4", "-1", "0", "0.5"]
    assert chart.series == {"this day": [0.25, 0, 0.75, 0], "earlier days": [0, 0.25, 0, 0.75]}


def test_the_index_follows_each_action_and_source(week):
    day = make_day(rate=0.01, entries={("shown", "read"): 18_500, ("shown", "duplicate"): 500})
    trends = Trends(lake_of(day, week), make_config())
    (rate, _), (shown, clicks) = trends.of_actions(), trends.of_sources()
    assert rate.series["click"][-2:] == pytest.approx([0.1, 0.01], abs=0.01)
    assert [values[-1] for values in (*shown.series.values(), shown.usual[TOTAL])] == [
        18_000,
        500,
        18_000,
    ]
    assert (clicks.title, clicks.shaded) == ("Rows of clicks", [7])


def test_log_text_stays_text_and_nothing_is_loaded():
    days = lake_of(make_day(rate=0, domains=[MARKUP, "搜索"]), override=MARKUP)
    row = dict.fromkeys(REJECTED.names, MARKUP) | {"time": 2**62}
    drawn = Chart(MARKUP, [MARKUP], {MARKUP: [1]}, "groups").svg()
    for page in page_of(days, [row]), index_of(days), Page(f"<body>搜索{drawn}"):
        assert MARKUP in page.text
        assert "搜索" in page.text
        assert not {"id", "src", "style"} & {name for name, _ in page.attributes}
        links = {value for name, value in page.attributes if name == "href"}
        assert links <= {"index.html", "2026-03-10.html"}


@pytest.mark.parametrize("requests", [0, 1])
def test_a_day_with_next_to_nothing_has_a_page(requests, week):
    for earlier in ({}, week):
        days = lake_of(make_day(requests=requests), earlier)
        assert f"{requests} requests" in Page(Pages(days, make_config()).day(TODAY, [], [])).text
        assert "2026-03-10" in index_of(days).text


def test_small_domains_share_a_series():
    assert "10 other domains" in page_of(lake_of(make_day(domains=list("abcdefghijklmno")))).text


def test_bars_stack_up_to_a_round_top_and_a_line_breaks_at_a_gap():
    chart = Chart("", ["a", "b"], {"low": [10, None], "high": [30, 20]}, "stacks")
    boxes = re.findall(r'<rect x="\S+" y="(\S+)" width="\S+" height="(\S+)">', chart.svg())
    low, high, alone = ([float(number) for number in box] for box in boxes)
    assert chart.ticks == [0, 10, 20, 30, 40]
    assert (sum(high), sum(alone), alone[1]) == (low[0], sum(low), 2 * low[1])
    assert replace(chart, usual={TOTAL: [None, 55]}).ticks[-1] == 60
    line = Chart("", list("abcd"), {"x": [1, 2, None, 3]}, "lines").svg()
    assert re.findall("[ML]", re.search(r' d="(.*?)"', line)[1]) == ["M", "L", "M"]


def test_the_page_says_which_hours_are_uncovered_and_how_old_each_table_is(week):
    day = make_day()
    day.metrics["uncovered"] = {"click": {"9": 0.5, "10": 1, "21": 1}}
    day.metrics["table_age"] = {"catalogue": {"": 19.0}}
    text = page_of(lake_of(day, week)).text
    assert "the logs of click miss 2.5 hours, whose labels are masked" in text
    assert "09:00–11:00, 21:00–22:00" in text
    assert "catalogue is 19 days old" in text
    assert "Compared with 2026-03-03" in text
