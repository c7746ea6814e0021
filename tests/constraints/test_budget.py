"""Sources that would crash or exhaust llguidance are refused before it sees them, and large ones work."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from dotspec.constraints import budget
from dotspec.constraints.grammars import compile_grammar, embedded
from dotspec.errors import RequestError
from tests.fixtures.random_grammars import matches

SKIPPY = "a?" * 25_000
LINKS = {
    "$ref": lambda ref: ref,
    "items": lambda ref: {"items": ref},
    "anyOf": lambda ref: {"anyOf": [ref]},
    "allOf": lambda ref: {"allOf": [ref]},
    "properties": lambda ref: {"properties": {"a": ref}},
}


def chain(link, length):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "object"}}}


def rules(body, length, name="r", start="start", sign=":"):
    lines = [f"{name}{i} {sign} " + body.replace("@", f"{name}{i + 1}") for i in range(length)]
    return "\n".join([f"{start} {sign} {name}0", *lines, f'{name}{length} {sign} "b"'])


def gbnf(body, length):
    return rules(body, length, start="root", sign="::=")


def nested(depth):
    return '{"items":' * depth + "{}" + "}" * depth


def keys(count, schema):
    return {f"k{i}": schema for i in range(count)}


def fan(ref):
    return {"properties": keys(2, {"type": "object"} | ref)}


PAST = [
    *((budget.CHAIN, "json_schema", lambda link=link: chain(link, 10_000)) for link in LINKS.values()),
    (budget.CHAIN, "grammar", lambda: "start: %json " + json.dumps(chain(LINKS["items"], 6000))),
    (budget.CHAIN, "grammar", lambda: rules('"a" @', 10_001)),
    (budget.CHAIN, "grammar", lambda: "start: %lark {" + rules("@", 10_001, "T") + "}"),
    (budget.CHAIN, "grammar", lambda: gbnf("@", 10_001)),
    (budget.CHAIN, "grammar", lambda: "root ::= " + "(" * 20_000),
    (budget.CHAIN, "regex", lambda: "(" * 20_000),
    (budget.RULES, "grammar", lambda: gbnf("@", 30_001)),
    (budget.RULE_ITEMS, "grammar", lambda: "start: " + '"a"?' * 50_001),
    (budget.ALTERNATIVES, "grammar", lambda: "start: " + '"a"|' * 10_001),
    (budget.NESTING, "json_schema", lambda: nested(200)),
    (budget.NESTING, "json_schema", lambda: nested(100_000)),
    (budget.TEXT, "grammar", lambda: " " * 8_000_001),
    (budget.ITEMS, "json_schema", lambda: {"enum": [0] * 250_001}),
    (budget.SCHEMA_SIZE, "json_schema", lambda: chain(fan, 40)),
    (budget.SCHEMA_SIZE, "json_schema", lambda: {"properties": keys(5000, {})}),
    (budget.SCHEMA_SIZE, "json_schema", lambda: {"properties": keys(500, {}), "minProperties": 1}),
    (budget.SCHEMA_SIZE, "json_schema", lambda: {"patternProperties": keys(1000, {})}),
    (budget.MERGES, "json_schema", lambda: {"allOf": [{"enum": [1, 2]}] * 40}),
    (budget.COPIES, "json_schema", lambda: {"enum": [1] * 9000, "properties": keys(900, {})}),
    (budget.PATTERN_SIZE, "regex", lambda: r"\w" * 50_000),
    (budget.PATTERN_SIZE, "regex", lambda: "(?i)" + r"[\s\S]" * 1000),
    (budget.PATTERN_SIZE, "grammar", lambda: rules("@ @", 40, "T").replace('"b"', "/[ab]/")),
    (budget.FIXED_TEXT, "regex", lambda: "b|((a{1000}){1000}){1000}"),
    (budget.FIXED_TEXT, "grammar", lambda: gbnf("@ @", 40)),
    (budget.FIXED_TEXT, "json_schema", lambda: {"const": "a" * 300_000}),
    (budget.SKIPS, "regex", lambda: SKIPPY),
    (budget.SKIPS, "regex", lambda: "[bc]{9}" + SKIPPY),  # llguidance would get there at the tenth mask
    (budget.SKIPS, "regex", lambda: "(?x)" + "([[[a]]] | ) " * 4000),
    (budget.SKIPS, "json_schema", lambda: {"pattern": SKIPPY}),
    (budget.SKIPS, "json_schema", lambda: {"patternProperties": {SKIPPY: {}}}),
    (budget.SKIPS, "json_schema", lambda: {"propertyNames": {"pattern": SKIPPY}}),
    (budget.SKIPS, "json_schema", lambda: {"x-guidance": {"item_separator": SKIPPY}}),
    (budget.SKIPS, "grammar", lambda: f"start: /{SKIPPY}/"),
    (budget.SKIPS, "grammar", lambda: f'start: "a"\n%ignore /{SKIPPY}/'),
    (budget.SKIPS, "grammar", lambda: f"start[stop=/{SKIPPY}/]: /a/"),
    (budget.SKIPS, "grammar", lambda: "start[lazy]: " + '["a"] ~"b" ' * 2000),
    (budget.SKIPS, "grammar", lambda: rules("@ @", 15, "T") + "?"),
    (budget.SKIPS, "grammar", lambda: "root ::= " + '"a"? "b"? ' * 2000),
]


@pytest.mark.parametrize(("limit", "name", "source"), PAST)
def test_a_refusal_names_its_limit(limit, name, source):
    with pytest.raises(budget.LimitError) as error:
        compile_grammar(name, source())
    assert str(limit.refusal()) in str(error.value)


def test_a_schema_that_holds_itself_is_refused():
    schema = {}
    schema["items"] = schema
    with pytest.raises(RequestError, match="nesting"):
        compile_grammar("json_schema", schema)


def test_long_chains_work_on_a_small_stack():
    sources = [("json_schema", chain(LINKS["items"], 3000), "[[]]"), ("grammar", rules('"a" @ | "b"', 3000), "aab")]
    program = """if True:
        import concurrent.futures, json, sys, threading
        from tests.fixtures.random_grammars import matches
        threading.stack_size(256 << 10)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            found = [pool.submit(matches, *source).result() for source in json.load(sys.stdin)]
        print(found, threading.stack_size() >> 10)
    """
    command, root = [sys.executable, "-c", program], Path(__file__).parents[2]
    done = subprocess.run(command, input=json.dumps(sources), capture_output=True, text=True, cwd=root, timeout=300)
    assert done.stdout == "[[True], [True]] 256\n", done.stderr


@pytest.mark.parametrize(
    ("name", "source", "text"),
    [
        ("json_schema", {"type": "array", "maxItems": 10**9, "items": {"maxLength": 10**9}}, '["a"]'),
        ("json_schema", {"minProperties": 1, "maxProperties": 10**9, "items": {"minItems": 10**9}}, '{"a":1}'),
        ("json_schema", chain(lambda ref: {"properties": keys(2, ref)}, 40), '{"k1":{}}'),
        ("json_schema", chain(lambda ref: {"allOf": [ref, ref]}, 40), "{}"),
        ("json_schema", {"type": "string", "enum": [f"word{i}" for i in range(5000)]}, '"word4999"'),
        ("regex", "(a?){1000000000}[bc]{0,1000000000}", "aab"),
        ("grammar", 'root ::= ("(" root ")"){0,1000000000}', "()(())"),
    ],
)
def test_large_but_cheap_sources_work(name, source, text):
    assert matches(name, source, text) == [True]


def test_a_hundred_tools_with_nested_schemas_work():
    def tool(number):
        leaves = keys(6, {"anyOf": [{"type": "string", "pattern": rf"^\w+{number}?$"}, {"type": "null"}]})
        definitions = {"row": {"type": "object", "properties": leaves | {"rows": {"items": {"$ref": "#/$defs/row"}}}}}
        schema = {"type": "object", "properties": keys(8, {"$ref": "#/$defs/row"}), "$defs": definitions}
        return {"properties": {"name": {"const": f"f{number}"}, "arguments": embedded(schema)}, "required": ["name"]}

    call = '{"name":"f99","arguments":{"k7":{"rows":[{"k0":"%s"}]}}}'
    assert matches("json_schema", {"anyOf": [*map(tool, range(100))]}, call % "a9", call % "-") == [True, False]


@pytest.mark.parametrize(
    ("grammar", "endless"),
    [
        ('start: /a+/ "a"', True),
        ('start: /[bc]/ A A\nA: ("a" /[b]/){1,}', True),
        ('start: /(a|[^\\s\\S])*/ x\nx: x "b"', True),
        ('start: A "a"\nA: /[ab]+/ & /[ac]+/', True),
        ('root ::= "a"+ x\nx ::= x root', True),
        ('root ::= "(" root ")" | "a"+ root [b-a]', True),
        ('start: "a"+ /[a-z]+/ WS\nWS: (/[ \\n]/ | "x")*', False),
        ('root ::= "a"+ "a" | "(" root ")"', False),
    ],
)
def test_text_is_not_forced_where_it_might_never_end(grammar, endless):
    assert ("no_forcing" in compile_grammar("grammar", grammar)) == endless  # else the next line would hang
    assert matches("grammar", grammar, "bab!", "aa!") == [False, False]


def test_the_work_of_one_mask_is_bounded():
    with pytest.raises(RequestError, match="limit on the work for one token"):
        matches("grammar", 'start: /[bc]/ "a"{1000000000}', "baa")
