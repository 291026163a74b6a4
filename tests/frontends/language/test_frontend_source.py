import json
from types import MappingProxyType

import numpy as np
import pytest

from recir.errors import LimitError, SpecError, UsageError
from recir.frontends.language import parse_json, read_json

VALUE = {"_about": "caf\u00e9", "index": {"i": 4}, "in": ["x"]}
TEXT = json.dumps(VALUE, indent=1, ensure_ascii=False)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
def test_a_file_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "node.json"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert read_json(path) == read_json(str(path)) == read_json(path.read_bytes()) == VALUE


def test_text_and_a_path_that_looks_like_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "[old].json").write_text(TEXT, encoding="utf-8")
    assert read_json("\ufeff " + TEXT) == read_json("[old].json") == VALUE


def test_python_values_become_plain_json():
    source = {"index": MappingProxyType({"i": np.int64(4)}), "in": (np.str_("x"),), 3: np.ones(1)}
    assert json.dumps(read_json(source)) == '{"index": {"i": 4}, "in": ["x"], "3": [1.0]}'


def test_a_mapping_is_copied():
    assert read_json(VALUE)["index"] is not VALUE["index"]


def test_a_member_given_twice_is_rule_35():
    with pytest.raises(SpecError, match=r'^IR_SPEC 3.2 \(rule 35\): .*"i"'):
        parse_json('{"index": {"j": 1, "i": 2, "i": 2}}')


def test_an_integer_of_thousands_of_digits_is_read():
    assert parse_json("9" * 5000) > 2**64


@pytest.mark.parametrize("depth", [101, 900, 100_000])
def test_text_may_nest_a_hundred_levels_and_no_more(depth):
    def nest(levels):
        return '{"a": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    assert parse_json(nest(100)) == json.loads(nest(100))
    with pytest.raises(LimitError, match="100 levels"):
        parse_json(nest(depth))


def cyclic():
    node = {}
    node["let"] = [node]
    return node


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('{"in": ["x"],\n "index" {}}', "line 2, column 10"),
        ("", "empty"),
        (b"\xff\xfe{", "not valid JSON"),
        (b"", "empty"),
        (b"\xef\xbb\xbf", "empty"),
        ("no/such/file.json", "no/such/file.json"),
        (".", "cannot read"),
        ("a\0b", "cannot read"),
        (None, "not NoneType"),
        (cyclic(), "contains itself"),
        ({"index": {4}}, "type set"),
        ({("i",): 4}, "not tuple"),
    ],
)
def test_what_cannot_be_read_names_its_cause(source, cause):
    with pytest.raises(UsageError, match=cause):
        read_json(source)
