import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from ctxunits.jobs.config import load_config
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.rules import Action
from ctxunits.schemas.config.sources import Csv, Source
from ctxunits.schemas.errors import ConfigError

BASE = """\
sources:
  shown:
    role: exposures
    path: logs/{day}.csv
    columns: {request_id: req, item_id: sku, time: ts}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "pipeline.yaml").write_text(text)
        return load_config(tmp_path / "pipeline.yaml")

    return load


def test_paths_are_relative_to_the_file_and_urls_are_kept(load, tmp_path):
    config = load(BASE + "output: s3://bucket/lake\n")
    assert config.sources["shown"].path == (f"{tmp_path}/logs/{{day}}.csv",)
    assert config.output == "s3://bucket/lake"


@pytest.mark.parametrize("name", ["0x_", "~no-such-user"])
def test_a_folder_may_look_like_a_number_or_a_home(load, tmp_path, name):
    assert load(f"{BASE}output: {name}\n").output == f"{tmp_path}/{name}"


def test_durations_are_milliseconds_and_survive_a_round_trip(load):
    config = load(BASE + "history: {lookback: 1d12h}\nmatching: {known_delay: 0}\n")
    assert (config.history.lookback, config.matching.known_delay) == (129_600_000, 0)
    assert Config.model_validate_json(config.model_dump_json()).model_dump() == config.model_dump()


def test_yaml_does_not_reinterpret_names_and_ids(load):
    config = load(BASE + "    domain: no\n    complete: yes\nnull_ids: [007, 0, 1_0, 1970-01-01]\n")
    assert config.null_ids == ("007", "0", "1_0", "1970-01-01")
    assert (config.sources["shown"].domain, config.sources["shown"].complete) == ("no", True)


def test_a_block_may_be_left_empty(load):
    blank = "actions:\n  click:\nhistory:\nfeatures:\n  item:\n    # dwell: numeric\n"
    assert load(BASE + blank).model_dump() == load(BASE).model_dump()


def test_a_domain_may_be_a_number_and_stand_alone(load):
    config = load(BASE + "targets: {history_only: 4}\nhistory: {domain_caps: {1: 8}}\n")
    assert (config.targets.history_only, config.history.domain_caps) == (("4",), {"1": 8})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "histroy: {}", "histroy: unknown key; did you mean history?"),
        (BASE + "training: {epohcs: 1}", "training.epohcs: unknown key"),
        (BASE.replace("role:", "rol:"), "sources.shown.rol: unknown key; did you mean role?"),
        (BASE.replace("exposures", "views"), "sources.shown.role: input should be 'exposures'"),
        (BASE.replace("time: ts", "time: ts, user: u"), "sources.shown.columns.user: unknown key"),
        (BASE.replace("item_id: sku, ", ""), "sources.shown.columns.item_id: a source of"),
        (BASE.replace(", time: ts", ""), "sources.shown.columns.time: map it here"),
        (BASE + "    labels: {buy: b}", "sources.shown.labels.buy: declare buy under actions"),
        (BASE + "    action: click", "sources.shown.action: a source of exposures cannot"),
        (BASE + "    csv: {encoding: latin-99}", "sources.shown.csv.encoding: 'latin-99' is no"),
        (BASE + "    csv: {separator: §}", "sources.shown.csv.separator: '§' cannot serve"),
        (BASE + "actions: {click: {window: 30}}", "actions.click.window: '30' is not a duration"),
        (BASE + "actions: {buy: {after: cart}}", "actions.buy.after: cart is not declared"),
        (BASE + f"actions: { {f'a{n}': {} for n in range(16)} }", "actions: at most 15"),
        (BASE + "timezone: Mars", "timezone: 'Mars' is no time zone"),
        (BASE + "features: {item: {price: float}}", "features.item.price.kind: input should be"),
        (BASE + "sources: {}", "line 6: the key sources is repeated"),
        (BASE + "history: [", "line 6: "),
        (BASE + "null_ids: [NULL]", "null_ids.0: input should be a valid string, not None; write"),
        ("output: lake", "sources: this key is required"),
        ("", "a config is a mapping"),
    ],
)
def test_a_wrong_config_gives_one_line_with_file_and_key(load, tmp_path, text, message):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert str(raised.value).startswith(f"{tmp_path}/pipeline.yaml: {message}")
    assert "\n" not in str(raised.value)


def test_endless_nesting_is_a_wrong_config(load):
    # Torch's compiler raises the limit in any process that has used it.
    with pytest.raises(ConfigError, match="nested too deeply"):
        load(sys.getrecursionlimit() * "- ")


def layers(first, later, count):
    """Anchors of which each names the one before it, where `later` has an @."""
    rest = (f"  - &n{n + 1} {later.replace('@', f'*n{n}')}\n" for n in range(count))
    return f"null_ids:\n  - &n0 {first}\n{''.join(rest)}"


OVERSIZED = {
    "aliases": (layers("[a]", "[@, @]", 40), "too large"),
    "merge keys": (layers("{a: b}", "{<<: [@, @]}", 30), "too large"),
    "a long text, repeated": (layers("a" * 2**15, "[@, @]", 6), "too large"),
    "a long file": ("#" * 2**20, "too large"),
    "many values": (f"null_ids: [{'a,' * 400_000}]", "too large"),
    "a chain of aliases": (layers("[a]", "[[[[@]]]]", 20), "nested too deeply"),
    "a list in itself": ("null_ids: &ids [*ids]", "nested too deeply"),
    "a mapping merged into itself": ("history: &h {<<: *h}", "nested too deeply"),
}


@pytest.mark.parametrize("kind", OVERSIZED)
def test_a_config_past_the_limits_is_refused(load, kind):
    text, message = OVERSIZED[kind]
    with pytest.raises(ConfigError, match=f"pipeline.yaml: {message}"):
        load(BASE + text)


def test_aliases_and_merge_keys_within_the_limits_are_expanded(load):
    config = load(BASE.replace("shown:", "shown: &shown") + "  feed: {<<: *shown, domain: feed}\n")
    assert config.sources["feed"].columns == config.sources["shown"].columns


def test_the_json_schema_takes_short_forms_and_refuses_unknown_keys():
    short = "    explode: sku\nfeatures: {item: {price: numeric}}\nhistory: {lookback: 7d}\n"
    jsonschema.validate(yaml.safe_load(BASE + short), Config.model_json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(BASE + "histroy: {}"), Config.model_json_schema())


def test_loading_needs_no_data_engine(load, tmp_path):
    load(BASE)
    script = (
        "import sys; sys.modules.update(polars=None, pyarrow=None, torch=None);"
        "from ctxunits.jobs.config import load_config; load_config(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "pipeline.yaml"], check=True)


def test_the_reference_names_every_key(load):
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text(encoding="utf-8")
    config = load(page.split("```yaml\n")[1].split("```")[0])
    keys = [*config.model_dump(), *Source.model_fields, *Csv.model_fields, *Action.model_fields]
    for section in ("units", "matching", "history", "targets", "splits", "limits"):
        keys += [f"{section}.{key}" for key in getattr(config, section).model_dump()]
    assert [key for key in keys if f"`{key}`" not in page] == []
