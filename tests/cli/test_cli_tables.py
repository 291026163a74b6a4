"""CSV files in and out of `recir run`."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
from command_line import REFERENCE, SUMS, W, cli, saved
from numpy.testing import assert_allclose, assert_array_equal

from recir.formats import csv_file

CLEAN = "day,temp °C,load\nMon,1.5,1200.25\nTue,-2.25,987\nWed,0.125,15000\n"
VALUES = [[1.5, 1200.25], [-2.25, 987], [0.125, 15000]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
BOTH = ("--columns", "temp °C,load")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    node = {"index": {"i": None}, "weights": {}, "let": [], "update": ["s[i] = x[i]"]}
    saved("copy.json", SUMS | node)


def run(content, *arguments, node="copy.json"):
    Path("in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return cli("run", node, "-i", "in.csv", *arguments, *REFERENCE)


def rows_of(content, *arguments, **options):
    result = run(content, *arguments, "-o", "y.npy", **options)
    assert result.code == 0, result.err
    return np.load("y.npy")


def written(path, **options):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file, **options))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        GERMAN,
        CLEAN.replace(",", "\t"),
        GERMAN.replace(";", "\t").encode("utf-16"),
        GERMAN.replace("\n", "\r\n").encode("cp1252"),
        CLEAN.replace("\n", "\r").encode("utf-8-sig"),
        CLEAN.replace(",", " , ").rstrip(),
        f"Load, by day, 2024\nload\n\n{GERMAN}",
        f"sep=;\nExported;12\n;;\n{GERMAN};;\n;;\n",
        CLEAN.replace("\nTue", "\n\n,,\n  \nday,temp °C,load\nTue"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("Tue", '"Tue;\n""late"", wet"'),
        CLEAN.replace("1200.25", '"1,200.25"').replace("15000", '"15,000"'),
        GERMAN.replace("1200", "1.200").replace("15000", "15\u00a0000").replace("-", "\u2212"),
        CLEAN.replace("15000", "1.5E+04").replace("load", "LOAD"),
    ],
    ids=range(15),
)
def test_a_table_as_people_save_it(content):
    assert_array_equal(rows_of(content, *BOTH), VALUES)


@pytest.mark.parametrize(
    ("content", "arguments", "expected"),
    [
        (CLEAN, ["--columns", "load,temp*"], np.fliplr(VALUES)),
        ("t\n1,5\n2\n", [], [[1.5], [2]]),
        ("Readings\n\nt\n1.234\n2\n\n", [], [[1.234], [2]]),
        ("a,xs\n1,2\n", [], [[2]]),
        ("# a,b\n1,2\n", ["--columns", "a"], [[1]]),
        ('"a, b [m]",c=d\n1,2\n', ["--columns", '"c=d","a, b [m]"'], [[2, 1]]),
        ("a;b\n1,234;5,000\n", ["--columns", "*"], [[1.234, 5]]),
        ("a;b\n1.234;5\n", ["--columns", "*", "--decimal", ","], [[1234, 5]]),
        ("a;b\n1.234;5\n", ["--columns", "*", "--decimal", "."], [[1.234, 5]]),
        (",a,b\n0,1.5,2.5\n1,3.5,4.5\n", ["--columns", "*"], [[1.5, 2.5], [3.5, 4.5]]),  # pandas
        (",0,1\n0,1.5,2.5\n1,0,7\n", ["--columns", "0,1"], [[1.5, 2.5], [0, 7]]),
        (",2023\nx,2.5\ny,20\n", ["--columns", "2*"], [[2.5], [20]]),
        (",a\nMon,1\nTue,NA\nWed,3\n", ["--allow-missing"], [[1], [np.nan], [3]]),
        ("a,21\nb,5\n\nday,a\nMon,1\n", ["--columns", "a"], [[1]]),
        ("d,a\nMon,\nd,a\nTue,1\n", ["--columns", "a", "--allow-missing"], [[np.nan], [1]]),
        ("d,a\nMon,1\n,\n,\n", ["--columns", "a", "--allow-missing"], [[1]]),
        ("part,a\nTotal,1\nTotal,2\n", ["--columns", "a"], [[1], [2]]),
        ("a,b\n1,\nNA,4\n", ["--columns", "*", "--allow-missing"], [[1, np.nan], [np.nan, 4]]),
    ],
)
def test_which_numbers_are_read(content, arguments, expected):
    assert_array_equal(rows_of(content, *arguments), np.float32(expected))


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [
        (CLEAN, [], "--columns COLUMN,...; in.csv has 'day', 'temp °C', 'load'"),
        (CLEAN, ["--columns", "lode"], "no column 'lode'; it has 'day'"),
        (CLEAN, ["--columns", "day"], "line 2, column 'day': 'Mon' is not a number"),
        (CLEAN, ["--columns", "zs=load"], "'zs'"),
        (CLEAN, [*BOTH, "--keep", "night"], "no column 'night'"),
        (CLEAN.replace("987", ""), BOTH, "line 3, column 'load' has no value"),
        (CLEAN.replace(",987", ""), BOTH, "line 3, column 'load' has no value"),
        (CLEAN.replace("987", "NaN"), BOTH, "line 3, column 'load' has no value"),
        (CLEAN.replace("987", "987,5"), BOTH, "line 3 has 4 cells"),
        (CLEAN.replace("987", '"987,5"'), BOTH, "does not have the decimal mark '.'"),
        (CLEAN.replace("987", "1700000001"), BOTH, "line 3, column 'load' has"),
        (CLEAN.replace("987", "1e39"), BOTH, "too large"),
        (CLEAN.replace("987", "9" * 5000), BOTH, "too large"),
        (CLEAN.replace("Tue", '"Tue'), BOTH, "line 3: unexpected end"),
        (CLEAN.replace("day", "load"), BOTH, "several columns called 'load'"),
        (CLEAN + "Total,1,2\n", BOTH, "line 5 is a row of 'Total'"),
        (CLEAN.replace("Tue", ",,\nTue"), [*BOTH, "--allow-missing"], "line 3 is empty"),
        ("t\n1\n\n2\n", [], "line 3 is empty"),
        ("a,b\n1,2\n,\n", ["--columns", "*", "--allow-missing"], "line 3 is empty"),
        ("t\nerror\n2\n", [], "header in line 1 or 2"),
        ("a;b\n1.234;5\n", ["--columns", "*"], "--decimal"),
        ('a,b\n"1,234",5\n', ["--columns", "*"], "--decimal"),
        ("1,2\n3,4\n", [], "no header"),
        ("1,2\n3,4\n", ["--columns", "*"], "no header"),
        ("1,2\nNA,NA\n3,4\n", ["--columns", "*", "--allow-missing"], "numbers in line 1"),
        ("5,6\n1,2\n3,4\n", ["--columns", "1,2"], "numbers in line 1"),
        ("0,1\n1,1\n0,1\n", ["--columns", "0,1"], "line 3 may be data or a repeat"),
        ("a\n1\n\na,b\n5,6\n", ["--columns", "a"], "line 4"),
        ("a\n1\n\nb,c\n5,6\n", ["--columns", "*"], "line 2"),
        (CLEAN.replace("Wed", "Subtotal,1,2\nWed"), BOTH, "line 4 is a row of 'Subtotal'"),
        (CLEAN.replace("Tue", "Total").replace("Wed", "Total"), BOTH, "line 3 is a row of"),
        (CLEAN + "Mean,1,2\n", BOTH, "line 5 is a row of 'Mean'"),
        ("day,temp °C,load\n", BOTH, "no rows"),
        ("", [], "is empty"),
        (b"PK\x03\x04", [], "workbook"),
    ],
    ids=range(35),
)
def test_a_table_that_cannot_be_read_names_the_cause(content, arguments, words):
    code, out, err = run(content, *arguments, "-o", "y.csv")
    assert (code, out) == (1, "") and words in err and not os.path.exists("y.csv")


def test_a_table_past_the_limit_is_refused_unread():
    with open("big.csv", "wb") as file:
        file.truncate(csv_file.MAX_BYTES + 1)
    assert "limit of 64 MiB" in cli("run", "copy.json", "-i", "big.csv").err


@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
def test_an_average_skips_empty_cells_as_pandas_does(columns):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": [np.nan, 1, np.nan, 4, np.nan], "b": [2, np.nan, 3, 5, 1]})[columns]
    np.save("alpha.npy", [0.25] * len(columns))
    options = ("-w", "alpha.npy", "--set", "missing=skip", "--columns", "*", "-o", "y.csv")
    assert run(frame.to_csv(index=False), *options, node="ema").code == 0
    expected = frame.ewm(alpha=0.25, adjust=False, ignore_na=True).mean()
    assert_allclose(pd.read_csv("y.csv"), expected)


def test_each_input_has_its_own_columns():
    pair = {"in": ["xs", "d"], "index": {"i": 3, "o": 1}, "inputs": ["x[i]", "d[o]"]}
    saved("pair.json", SUMS | pair | {"update": ["s[i] = p[i] - d[0]"]})
    np.savez("w.npz", **{"blk.0.w": W})
    Path("d.tsv").write_text("level\tother\n100\t0\n")
    table, options = "a1,a2,a3,b\n1,2,3,10\n", ("-w", "w.npz", "--columns", "xs=a?")
    assert "--columns d=COLUMN" in run(table, *options, node="pair.json").err
    for more, d in [(["--columns", "d=b"], 10), (["-i", "d=d.tsv", "--columns", "d=level"], 100)]:
        assert_array_equal(rows_of(table, *options, *more, node="pair.json"), [W * [1, 2, 3] - d])


def test_written_numbers_keep_every_bit_and_streams_lie_side_by_side():
    xs = np.random.default_rng(0).integers(0, 0x7F000000, (2, 150, 2), np.uint32).view("f4")
    np.save("x.npy", xs)
    assert cli("run", "copy.json", "-i", "x.npy", "-o", "y.tsv", *REFERENCE).code == 0
    header, *lines = written("y.tsv", delimiter="\t")
    assert header == ["stream0_ys_0", "stream0_ys_1", "stream1_ys_0", "stream1_ys_1"]
    assert_array_equal(np.array(lines, "f4"), np.hstack(xs))


def test_kept_columns_stay_with_their_rows_and_text_stays_text():
    saved("copy.json", SUMS | {"out": "=cmd", "index": {"i": 1}})
    np.savez("w.npz", **{"blk.0.w": [1]})
    notes = ["=1+1", "-2.5", 'a "b", c', "@é", *map(str, range(100))]
    quoted = ['"' + note.replace('"', '""') + '"' for note in notes]
    table = "+note,x\n" + "".join(f"{note},1\n" for note in quoted)
    assert run(table, "-w", "w.npz", "--columns", "x", "--keep", "+note", "-o", "y.csv").code == 0
    header, *lines = written("y.csv")
    assert header == ["'+note", "'=cmd"]
    shown = ["'=1+1", *notes[1:3], "'@é", *notes[4:]]
    assert lines == [[note, f"{number}.0"] for number, note in enumerate(shown, 1)]


def test_the_options_of_a_table_need_one():
    np.save("x.npy", VALUES)
    assert "need a .csv" in cli("run", "copy.json", "-i", "x.npy", *BOTH).err
    assert "--keep needs" in run(CLEAN, *BOTH, "--keep", "day", "-o", "y.npy").err
    assert "replace the input" in run(CLEAN, *BOTH, "-o", "in.csv").err
