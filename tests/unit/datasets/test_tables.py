"""CSV files, Parquet files and data frames, as people save them."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from dataset_helpers import assert_same_transitions, load_log, make_log
from gymnasium import spaces

from plywise import UsageError
from plywise.core.spec import Spec
from plywise.datasets.dataset import Dataset

duckdb = pytest.importorskip("duckdb")

HEADER = "obs_0,obs_1,next_obs_0,next_obs_1,action,reward,terminated,truncated,episode,step"
COLUMNS = [column.tolist() for x in make_log().values() for column in x.reshape(8, -1).T]
ROWS = [",".join(map(str, row)) for row in zip(*COLUMNS, strict=True)]
TEXT = "\n".join([HEADER, *ROWS, ""])
DECIMAL_COMMA_TEXT = TEXT.replace(",", ";").replace(".", ",")
NAMED_TEXT = TEXT.replace(
    HEADER, "Tank Level,temp,next_tank level,temp_next,valve,gain,trip,limit,batch,k"
)
NAMED_OPTIONS = {
    "observation_columns": ("tank level", "TEMP"),
    "action_columns": "valve",
    "reward_column": "gain",
    "termination_column": "trip",
    "truncation_column": "limit",
    "episode_column": "batch",
    "step_column": "k",
}


def write_table(content, name="log.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def replace_steps(values):
    rows = [f"{row.rpartition(',')[0]},{value}" for row, value in zip(ROWS, values, strict=True)]
    return "\n".join([HEADER, *reversed(rows)])


VARIANTS = {
    "plain": (TEXT, {}),
    "semicolons": (TEXT.replace(",", ";"), {}),
    "tabs": (TEXT.replace(",", "\t"), {}),
    "spaces after commas": (TEXT.replace(",", ", "), {}),
    "decimal commas": (DECIMAL_COMMA_TEXT, {"csv_decimal": "comma"}),
    "byte-order mark and CRLF": ("\ufeff" + TEXT.replace("\n", "\r\n"), {}),
    "UTF-16": (TEXT.encode("utf-16"), {"csv_encoding": "utf-16"}),
    "title": ("Plant log, week 3\n\n" + TEXT, {}),
    "padded title": ("Plant log" + "," * 9 + "\n" + TEXT, {"csv_skip_rows": 1}),
    "empty rows": ("\n".join([HEADER, *ROWS[:2], "", "," * 9, *ROWS[2:], "", ""]), {}),
    "whitespace-only lines": ("\n".join([HEADER, *ROWS[:2], "  ", *ROWS[2:], "\t", ""]), {}),
    "mixed line endings": (TEXT.replace("\n", "\r\n", 3), {}),
    "UTF-16 and mixed line endings": (
        TEXT.replace("\n", "\r\n", 3).encode("utf-16"),
        {"csv_encoding": "utf-16"},
    ),
    "upper case": (TEXT.upper(), {}),
    "reversed columns": ("\n".join(",".join(x.split(",")[::-1]) for x in [HEADER, *ROWS]), {}),
    "reversed rows": ("\n".join([HEADER, *reversed(ROWS)]), {}),
    "numeric flags": (TEXT.replace("True", "1.0").replace("False", "0"), {}),
    "pandas index": ("\n".join([f",{HEADER}", *(f"{i},{x}" for i, x in enumerate(ROWS))]), {}),
    "ISO times": (replace_steps(f"2026-03-01T10:0{index}:00+01:00" for index in range(8)), {}),
    "named columns": (NAMED_TEXT, NAMED_OPTIONS),
    "column pattern": (TEXT, {"observation_columns": "obs_*"}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variants_give_the_same_transitions(variant, caplog):
    content, options = VARIANTS[variant]
    assert_same_transitions(load_log(write_table(content), **options), load_log(make_log()))
    assert not caplog.text


def test_file_name_is_literal_and_may_be_compressed():
    write_table(TEXT.replace("0.25", "0.75"), "log1.csv")
    for name in ("log[1].csv", "log*.csv", "it's.csv", "reward=3/log.csv"):
        assert_same_transitions(load_log(write_table(TEXT, name)), load_log(make_log()))
    assert_same_transitions(
        load_log(write_table(gzip.compress(TEXT.encode()), "log.csv.gz")), load_log(make_log())
    )
    with pytest.raises(UsageError, match="not an existing local file"):
        load_log("log?.csv")


@pytest.mark.parametrize(
    "projection",
    [
        "*",
        "[obs_0, obs_1] AS observation, [next_obs_0, next_obs_1]::FLOAT[2] AS next_observation, "
        "[action] AS action, reward::DECIMAL(5, 2) AS reward, terminated, truncated, "
        "'run ' || episode AS episode, DATE '2026-01-01' + step::INT AS time",
    ],
)
def test_parquet_file_gives_the_same_transitions(projection):
    duckdb.connect().read_csv(write_table(TEXT)).project(projection).write_parquet("log.parquet")
    assert_same_transitions(load_log("log.parquet"), load_log(make_log()))


@pytest.mark.parametrize(
    ("expression", "message"),
    [("range(step)", "lengths from 0 to 2"), ("{'x': 1}", "must be numeric, got struct")],
)
def test_parquet_column_without_a_fixed_shape_is_rejected(expression, message):
    table = duckdb.connect().read_csv(write_table(TEXT))
    table.project(f"* REPLACE ({expression} AS action)").write_parquet("log.parquet")
    with pytest.raises(UsageError, match=message):
        load_log("log.parquet")


def test_list_and_scalar_columns_form_one_vector():
    table = duckdb.connect().read_csv(write_table(TEXT))
    table.project("* REPLACE ([obs_1] AS obs_1, [next_obs_0] AS next_obs_0)").write_parquet("a.pq")
    assert_same_transitions(load_log("a.pq"), load_log(make_log()))


def test_data_frame_gives_the_same_transitions():
    data_frame = pytest.importorskip("pandas").read_csv(write_table(TEXT))
    assert_same_transitions(load_log(data_frame), load_log(make_log()))


def test_named_suffixes_form_a_dict_observation():
    name = write_table(TEXT.replace("obs_0", "obs_Level").replace("obs_1", "obs_co2"))
    assert set(Dataset(name).spec.observation_space) == {"level", "co2"}
    space = spaces.Dict(Level=spaces.Box(0, 99, (1,)), co2=spaces.Box(-99, 0, ()))
    spec = Spec(observation_space=space, action_space=spaces.Box(-1, 1, (1,)))
    assert_same_transitions(load_log(name, spec), load_log(make_log()))
    with pytest.raises(UsageError, match="list them in order in observation_columns"):
        load_log(name)


def test_unused_columns_are_reported(caplog):
    load_log(write_table(TEXT.replace("truncated", "trunacted")))
    assert "these columns are not used: trunacted" in caplog.text


def test_column_named_t_does_not_order_the_rows():
    text = replace_steps(range(8)).replace("episode,step", "batch,T")
    assert load_log(write_table(text)).reward.tolist() == make_log()["rewards"][::-1].tolist()


def test_late_fraction_in_a_column_of_integers_is_not_rounded():
    rows = ["obs_0,obs_1,action,reward,terminated", *["0,0,0,1,1"] * 25_000, "0,0,0,0.5,1"]
    assert load_log(write_table("\n".join(rows))).reward[-1] == 0.5


ERRORS = {
    "decimal commas": (
        DECIMAL_COMMA_TEXT,
        {},
        "contains '-0,25' in data row 1, .* set csv_decimal to comma",
    ),
    "decimal points": (
        TEXT.replace(",", ";"),
        {"csv_decimal": "comma"},
        "'-0.25' in data row 1, which is not a number",
    ),
    "padded title": (
        "Plant log" + "," * 9 + "\n" + TEXT,
        {},
        r"among \['Plant log'.* a title is above the header, set csv_skip_rows",
    ),
    "padded title and column options": (
        "Plant log" + "," * 9 + "\n" + NAMED_TEXT,
        NAMED_OPTIONS,
        "a title is above the header, set csv_skip_rows",
    ),
    "UTF-16": (TEXT.encode("utf-16"), {}, "not utf-8 encoded; set csv_encoding"),
    "short row": (
        "\n".join([HEADER, *ROWS[:3], "1,2", *ROWS[3:]]),
        {},
        "same number of fields.* line 5 is the first",
    ),
    "empty file": ("", {}, "log.csv is empty"),
    "no rows": (HEADER, {}, "no rows below its header"),
    "text": (
        TEXT.replace("\n10.5,", "\n#N/A,"),
        {},
        "column obs_0 in log.csv contains '#N/A' in data row 4",
    ),
    "empty cell": (
        TEXT.replace("\n10.5,-5.25,", "\n10.5,,"),
        {},
        "column obs_1 in log.csv contains an empty cell or nan in data row 4",
    ),
    "no episode ID": (
        TEXT.replace(",1,0\n", ",,0\n"),
        {},
        "column episode in log.csv contains an empty cell or nan in data row 4",
    ),
    "action outside bounds": (
        TEXT.replace("0.625", "1.5"),
        {},
        "column action in log.csv contains 1.5 in data row 8, .* action space",
    ),
    "local dates": (
        replace_steps(f"0{index + 1}/02/26" for index in range(8)),
        {},
        "not a number or an ISO 8601 time",
    ),
    "done flag": (
        TEXT.replace("terminated", "done").replace("truncated", "x"),
        {},
        "column done in log.csv does not say whether .* set termination_column, or set episode_end",
    ),
    "no terminations": (TEXT.replace("terminated", "trip"), {}, "has no termination column"),
    "missing index": (TEXT.replace(",obs_1", ",obs_2"), {}, "numbered consecutively"),
    "duplicate column": (TEXT.replace(",obs_1", ",obs_0"), {}, "do not form the observations"),
    "equivalent columns": (
        TEXT.replace(",obs_1", ",obs 0"),
        {},
        "has both columns 'obs_0' and 'obs 0'",
    ),
    "misspelt option": (TEXT, {"reward_column": "rewrd"}, "did you mean 'reward'"),
    "partial next columns": (
        NAMED_TEXT.replace("temp_next", "x"),
        NAMED_OPTIONS,
        "but not of 'temp'",
    ),
}


@pytest.mark.parametrize("fault", ERRORS)
def test_invalid_csv_is_rejected_with_its_cause(fault):
    content, options, message = ERRORS[fault]
    with pytest.raises(UsageError, match=message):
        load_log(write_table(content), **options)


def test_large_offset_is_detected_before_the_conversion_to_float32():
    values = 1.8e9 + np.random.default_rng(0).choice([-1, 1], 50)
    rows = [f"{value},0,0,0,1" for value in values]
    with pytest.raises(UsageError, match="varies by 2 around"):
        load_log(write_table("\n".join(["obs_0,obs_1,action,reward,terminated", *rows])))
