import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatplate.plain_yaml import load_yaml


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[.5, +1, 1., -.5e3, 1e3, 0o17, 0x1F, 010]", [0.5, 1, 1.0, -500.0, 1000.0, 15, 31, 10]),
        ("[on, no, 2025-01-31, 1:30, 1_000, =, <<]", ["on", "no", "2025-01-31", "1:30", "1_000", "=", "<<"]),
        ("[~, Null, TRUE, '1', !!str 1, !!float 1]", [None, None, True, "1", "1", 1.0]),
        ("{null: a, true: b, 1: c, 1.10: d}", {"null": "a", "true": "b", "1": "c", "1.10": "d"}),
        ("- &a {x: 1, y: 1}\n- {y: 2, <<: [*a, {x: 3}]}", [{"x": 1, "y": 1}, {"x": 1, "y": 2}]),
    ],
)
def test_values_are_those_of_yaml_1_2(text, value):
    assert json.dumps(load_yaml(text)) == json.dumps(value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\nb: !!bool foo", "at line 2, 'foo' is not a valid bool"),
        ("!!int ''", "not a valid int"),
        ("!!float x", "not a valid float"),
        ("!!binary aGk=", "binary"),
        ("!!set {a}", "nothing for the tag"),
        ("!!map a", "expected a mapping"),
        ("!!python/object/apply:exit []", "nothing for the tag"),
        ("a: 1\na: 2", "at line 2, the key 'a' is repeated"),
        ("[a]: 1", "a key is not text"),
        ("<<: 1", "only mappings"),
        ("&a [*a]", "holds itself"),
        ("a: 1\n---\nb: 2", "single document"),
        ("\0", "special characters"),
    ],
)
def test_what_json_cannot_hold_is_refused_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        load_yaml(text)


def test_a_lenient_reading_takes_the_last_of_two_equal_keys():
    assert load_yaml("a: 1\na: 2", lenient=True) == {"a": 2}


words = st.text("ab1.:#-<é \n", max_size=6)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | words


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=8))
def test_json_is_read_as_json(value):
    text = json.dumps(value)
    assert json.dumps(load_yaml(text)) == text
