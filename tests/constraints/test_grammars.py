"""What GBNF, Lark and JSON schemas mean."""

import decimal
import enum
import json
import pathlib
import typing

import pydantic
import pytest

from dotspec.constraints import lexemes
from dotspec.constraints.grammars import compile_grammar, embedded
from dotspec.errors import RequestError
from tests.fixtures.random_grammars import fuzz, matches

STRING = {"type": "string"}
NESTED = 'root ::= "(" root ")" | '  # makes a grammar recursive, so that it cannot be one lexeme


def holds(name, source, good, bad):
    assert matches(name, source, *good, *bad) == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["owls", "ss"], ["s", "owl"]),
        (NESTED + 'word root "s" | "-"\nword ::= [a-z]+', ["a-s", "(ab(-)s)", "aa-ss"], ["a-ss"]),
        (NESTED + 'n gap\nn ::= [0-9]+ gap\ngap ::= " "?', ["(42  )", "4"], ["4   "]),
        (NESTED + '"é"+ root | "è"', ["ééè"], ["éé"]),  # the lexer sees only that both begin with C3
        (NESTED + '"ab" root | "a" root "c" | "b"', ["abc", "abb"], ["ab"]),
        (r'root ::= "d\u00e9\x41\U0001F98A\ud83e\udd8a\t\"\\\[\]\x7f"', ['déA🦊🦊\t"\\[]\x7f'], ["d"]),
        (r"root ::= [\u0430-\u044f]{2} [^\x00-\U0010FFFE]?", ["ая", "ая\U0010ffff"], ["ab", "аяя"]),
        (r"root ::= [a-c\-]+ [-x] [y-] [&&~~/^[]", ["a---&", "bxy["], ["d--&"]),
        ('root ::= "a" . "b" [] [^]', ["a\nb", "a🦊b"], ["ab"]),
        ('root ::= "#" | # "x"\n [#] "y" |', ["#", "#y", ""], ["x"]),
        ('root ::= "x"\nroot ::= start a-b aB ab\nstart ::= "1"\na-b ::= "2"\naB ::= "3"\nab ::=', ["123"], ["x"]),
        ('root ::= "ab"{ 2 , 3 } "c"{0} "d"{1,}?', ["abab", "abababdd"], ["ab", "ababc", "abbb"]),
        ('root ::= "a\nstart: b"', ["a\nstart: b"], ["a"]),
        ("root ::= " + '[^"]? ' * 900, ["a" * 900], ["a" * 901]),
        ("root ::= " + '("a" ' * 200 + ")?" * 200, ["", "a" * 200], ["a" * 201]),
        ('root ::= ("a" root)?', ["a" * 3000], ["b"]),
        ('root ::= "a" <sep> !<[98-99]> <[120]>', [[97, 258, 97, 120]], [[97, 258, 98, 120], "a<sep>ax"]),
        # Spellings that llama.cpp refuses
        ('\ufeffroot ::= "yes"\r\n  | my_no\r\n  "!"\r\nmy_no ::= \'no\'', ["yes", "no!"], ["no"]),
        (r'root ::= [\d\s]{,2} [^\w] "\/\."', ["1 -/.", "-/."], ["123-/.", "a/."]),
    ],
    ids=lambda value: ascii(value[:40]) if isinstance(value, str) else "",
)
def test_gbnf(grammar, good, bad):
    holds("grammar", grammar, good, bad)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('root ::= "a"\nb ::= ("c"\nd ::= "e"', 'line 2, a "\\(" is not closed'),
        ('root ::= "a")', "line 1, did not expect '\\)'"),
        ('\nroot ::= "a', "line 2, .* is not closed"),
        ("root ::= *", "did not expect"),
        (r'root ::= "\u12"', r"escape \\u"),
        (r'root ::= "\ud800"', "surrogate"),
        ('root ::= "a"{3,2}', "no count"),
        ("root ::= <word>", "not one token"),
        ("root ::= other", "'other' is not defined"),
        ('main ::= "a"', "'root' is not defined"),
        ('{"grammars": [{"lark_grammar": "start: /a/"}]}', "neither"),
    ],
)
def test_an_error_in_gbnf_is_named(grammar, message):
    with pytest.raises(RequestError, match=message):
        matches("grammar", grammar)


def test_lexemes_stay_whole_where_that_is_safe(monkeypatch):
    words = " | ".join(f'"w{number}"' for number in range(3000))
    grammar = f'root ::= "[" root* "]" | "\'" [^\']* "\'" | word "."\nword ::= {words}'
    holds("grammar", grammar, ["['a]'w2999.[]]"], ["w3000."])
    assert '"w2999"' in compile_grammar("grammar", grammar)
    monkeypatch.setattr(lexemes, "_MAX_STEPS", 0)
    assert '"a" "b"' in compile_grammar("grammar", NESTED + '"ab"')
    holds("grammar", NESTED + '"ab" [a-z]* root | "s"', ["(abss)"], ["ab"])


def test_lark_keeps_its_features():
    grammar = r"""%llguidance {}
        // it's a comment with %json { and "
        start: "%json /" WORD~2 thought | %json {"type": "string"} "!" | %lark { start: "n" /\/+/i
            } | list::0
        thought[suffix="."]: /.*/
        list::_: "p" list::set_bit(0) %if bit_clear(0) | "q" %if bit_set(0)
        WORD: ("a".."c" | INT) & ~"b"
        %import common.INT
    """
    holds("grammar", grammar, ["%json /acx.", r'"\u00e9"!', "n//", "pq"], ["%json /abx.", "q"])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "propertyNames": STRING, "additionalProperties": STRING}, [{"a": "b"}], [{"a": 1}]),
        ({"propertyNames": {"pattern": "^a"}, "additionalProperties": STRING}, [{"ab": ""}], [{"b": ""}, {"a": 1}]),
        ({"type": "array", "items": STRING, "uniqueItems": True}, [["a", "b"]], [[1]]),
        ({"anyOf": [{"not": {}}, STRING | {"format": "path"}]}, ["a"], [1]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**62), 0], [-(2**64), 2**64]),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, [0.5], [-1]),
        (STRING | {"maxLength": 2**53 - 1, "minLength": 1.0}, ["a"], [""]),
        (STRING | {"pattern": r"^(?!\.)(?!.*(\.\.))[a-z.(?=]+\b@x\Z"}, ["a.b@x", "(?=@x"], ["a@y", "A@x"]),
        (STRING | {"pattern": r"^\<\é\\b"}, ["<é\\b"], ["<é"]),
        (STRING | {"pattern": r"^(a)\1$"}, ["aa"], [1]),
        ({"properties": {"not": {}, "uniqueItems": STRING}}, [{"not": 1}], [{"uniqueItems": 1}]),
        ({"const": {"$ref": "#/x", "not": {}}}, [{"$ref": "#/x", "not": {}}], [{}]),
        ({"type": "array", "items": {"$ref": "#"}, "$id": "urn:example:a"}, [[[], [[]]]], [[1]]),
        ({"$ref": "#A", "definitions": {"a": STRING | {"$id": "#A"}}}, ["a"], [1]),
        ({"type": "object", "properties": {"schema": STRING}, "schema": {}}, [{"schema": ""}], [{"schema": 1}]),
    ],
)
def test_schemas_as_libraries_write_them(schema, good, bad):
    holds("json_schema", schema, *([json.dumps(value, ensure_ascii=False) for value in some] for some in (good, bad)))


def test_a_string_may_hold_any_unicode_escape():
    good = [json.dumps({"é": text}) for text in ("café", "\0", "🦊🦊🦊🦊")]
    holds(
        "json_schema", {"additionalProperties": STRING | {"maxLength": 4}}, good, [r'{"a":"\ud83e"}', '{"a":"cafés"}']
    )


class Cat(pydantic.BaseModel):
    kind: typing.Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: typing.Literal["dog"]
    pups: list["Dog"] = pydantic.Field([], description="Its own")


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    tags: set[str]
    path: pathlib.Path
    rent: decimal.Decimal
    keys: dict[enum.Enum("Door", {"front": "front door", "back": "back"}), int]


HOME = {
    "pet": {"kind": "dog", "pups": [{"kind": "dog"}]},
    "tags": ["a"],
    "path": "a",
    "rent": "1.5",
    "keys": {"back": 1},
}
WRAPPER = {"name": "home", "strict": True, "schema": Home.model_json_schema()}


@pytest.mark.parametrize(
    "source",
    [
        Home,
        WRAPPER,
        json.dumps(WRAPPER),
        {"type": "json_schema", "json_schema": WRAPPER},
        WRAPPER | {"type": "json_schema"},
    ],
    ids=["class", "wrapper", "text", "response_format", "text.format"],
)
def test_a_class_or_a_wrapper_is_its_schema(source):
    bad = [HOME | {"pet": {"kind": "fox"}}, HOME | {"rent": []}]
    if "propertyNames" in WRAPPER["schema"]["properties"]["keys"]:  # older pydantic leaves the keys open
        bad.append(HOME | {"keys": {"side": 1}})
    holds("json_schema", source, [json.dumps(HOME)], [*map(json.dumps, bad), "1"])


def test_an_embedded_schema_keeps_its_references():
    def tool(kind):
        properties = {"a": {"$ref": "#A"}, "more": {"$ref": "#"}}
        return {"$id": "urn:example:f", "properties": properties, "$defs": {"x": {"$anchor": "A", "type": kind}}}

    both = {"prefixItems": [embedded(tool("string")), embedded(tool("null"))]}
    holds("json_schema", both, ['[{"more":{"a":""}},{"a":null}]'], ['[{"more":{"a":null}}]', '[{},{"a":""}]'])
    part = embedded(tool("null"), part={"items": {"$ref": "#A"}})
    holds("grammar", f'start: "f" %json {json.dumps(part)}', ["f[null, null]"], ["f[1]", "f[null,  null]"])


@pytest.mark.parametrize("reference", ["#/$defs/missing", "#missing", "https://example.com/schema.json", 7])
def test_a_reference_must_be_inside_the_schema(reference):
    with pytest.raises(RequestError, match="points to nothing"):
        embedded({"$ref": reference})


def test_random_sources_agree_with_their_references_or_are_refused():
    for seed in range(80):
        fuzz(seed)
