"""A finished answer or strict call fits its schema, or is an error."""

import asyncio
import contextlib
import json
import os
import pickle
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

import dotspec
from dotspec import Completion, SchemaError, Stats
from dotspec.chat.calls import CallRules
from dotspec.chat.tools import QWEN_JSON
from dotspec.constraints import validation
from dotspec.constraints.validation import ReplyCheck
from dotspec.options import Options
from dotspec.tokenizer import Tokenizer
from tests.fixtures.vocabularies import byte_level

TOKENIZER = Tokenizer(byte_level())
DRAFT4, DRAFT7 = ({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (4, 7))
UNIQUE = {"properties": {"a": {"uniqueItems": True}}}
BACKTRACKING = {"pattern": r"^(a+)+\Z"}, json.dumps("a" * 60 + "b")  # `\Z` makes it Python's, which has no limit


def finished(text="", reason="stop", calls=(), stop_string=None):
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    fields = {"reasoning": "", "tokens": [], "logprobs": None, "stats": Stats(), "stop_string": stop_string}
    return Completion(text=text, tool_calls=calls, finish_reason=reason, **fields)


def check_answer(schema, text, **ending):
    return ReplyCheck(TOKENIZER, None, Options(json_schema=schema))(finished(text, **ending))


def check_calls(function, reply, required=False, schema=None):
    rules = CallRules(QWEN_JSON, {"f": function, "free": {"parameters": UNIQUE}}, required)
    return ReplyCheck(TOKENIZER, rules, Options(json_schema=schema))(reply)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "keyword"),
    [
        ({"not": {"const": "root"}}, "user", "root", "not"),
        ({"uniqueItems": True}, [4, 5], [4, 4], "uniqueItems"),
        ({"oneOf": [{"minimum": 2}, {"type": "integer"}]}, 1, 3, "oneOf"),
        ({"if": {"minimum": 2}, "then": {"const": 3}}, 3, 4, "const"),
        ({"patternProperties": {r"^\p{L}$": {}}, "unevaluatedProperties": False}, {"é": 1}, {"1": 1}, "unevaluated"),
        ({"multipleOf": 0.01}, 19.99, 19.995, "multipleOf"),
        # Older spellings, with and without their draft's name
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}, "dependencies"),
        ({"items": [{"$ref": "#A"}], "definitions": {"a": {"$id": "#A", "const": 1}}}, [1, 2], [2], "const"),
        ({"items": [{}], "additionalItems": False}, [1], [1, 2], "additionalItems"),
        ({"minimum": 5, "exclusiveMinimum": True}, 6, 5, "exclusiveMinimum"),
        (DRAFT4 | {"maximum": 0, "exclusiveMaximum": True}, -1, 0, "maximum"),
        (DRAFT7 | {"items": {"format": "uuid", "multipleOf": 0.1}}, [0.3], ["0"], "format"),
        (DRAFT7 | {"prefixItems": [{}], "items": False}, [1], [1, 2], "items"),
        (DRAFT7 | {"minimum": 0, "exclusiveMinimum": True}, 0.5, 0, "exclusiveMinimum"),
        (DRAFT4 | {"exclusiveMinimum": 0}, 1, 0, "exclusiveMinimum"),
        # Formats
        ({"format": "date"}, "2024-02-29", "2023-02-29", "format"),
        ({"format": "date-time"}, "1998-12-31T23:59:60Z", "1998-12-31T22:59:60Z", "format"),
        ({"format": "email"}, "a@b.c", "@", "format"),
        ({"format": "iri"}, "http://é.com", "é", "format"),
        ({"format": "json-pointer"}, "/a~0", "/a~", "format"),
        ({"format": "path", "maxLength": 1}, "?", "??", "maxLength"),
        # Patterns
        ({"pattern": r"^(?!.*\.\.)[a-z.]+$"}, "a.b", "a..b", "pattern"),
        ({"pattern": r"^(a|b)\1$"}, "aa", "aa\n", "pattern"),
        ({"pattern": r"^(?=.)\d$"}, "7", "७", "pattern"),
        ({"pattern": r"^[\p{L}\_\é]+\@\\b[[:digit:]]\z"}, "é_@\\b1", "1@\\b1", "pattern"),
        ({"pattern": r"^[\w-.]+\Z"}, "a-.", "é", "pattern"),
    ],
)
def test_a_breach_names_its_keyword(schema, good, bad, keyword):
    assert check_answer(schema, json.dumps(good)) == good
    with pytest.raises(SchemaError, match=rf"breaks its schema: at \$.*\({keyword}") as error:
        check_answer(schema, json.dumps(bad))
    assert error.value.text == pickle.loads(pickle.dumps(error.value)).text == json.dumps(bad)


def test_the_place_of_a_breach_is_named_through_references():
    schema = {"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"properties": {"b": {"$ref": "#"}}, "type": "object"}}}
    with pytest.raises(SchemaError, match=r"at \$\[1\]\.b\[0\], 7 is not of type 'object' \(type\)"):
        check_answer(schema, '[{}, {"b": [7]}]')


def test_text_wrappers_and_python_values_are_schemas_too():
    for schema in json.dumps(UNIQUE), {"name": "n", "schema": UNIQUE}, UNIQUE | {"default": object()}:
        with pytest.raises(SchemaError, match="uniqueItems"):
            check_answer(schema, '{"a": [1, 1]}')


def test_a_stop_string_may_not_cut_an_answer_but_the_length_may():
    assert check_answer({}, '{"a": "b', reason="length") is None
    assert check_answer({}, "[1]", stop_string="\n") == [1]
    with pytest.raises(SchemaError, match=r"stop string 'c'.*not JSON"):
        check_answer({}, '{"a": "b', stop_string="c")


def test_a_number_that_no_float_holds_is_an_error():
    with pytest.raises(SchemaError, match="finite"):
        check_answer({"type": "number"}, "1e999")


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('start: ("x" %json {"type": "array", "uniqueItems": true})+ "!"', "x[1]x[2, 3]!", "x[1]x[2, 2]!"),
        ('start: n\nn[capture]: "é" %json {\n"not": {"const": 12}}', "é123", "é12"),
        ('start: %json {"not": {"const": "é"}} | %json {"uniqueItems": true, "type": "array"}', "[1, 1]", '"é"'),
    ],
)
def test_a_schema_inside_a_lark_grammar_is_checked(grammar, good, bad):
    check = ReplyCheck(TOKENIZER, None, Options(grammar=grammar))
    assert check.is_needed and check(finished(good)) is None
    with pytest.raises(SchemaError, match="after %json breaks its schema") as error:
        check(finished(bad))
    assert error.value.text == bad


class Span(pydantic.BaseModel):
    start: int
    end: int

    @pydantic.model_validator(mode="after")
    def in_order(self):
        assert self.start <= self.end, "it runs backwards"
        return self


def test_a_class_has_its_validators_run():
    assert check_answer(Span, '{"start": 1, "end": 2}') == Span(start=1, end=2)
    with pytest.raises(SchemaError, match="it runs backwards") as error:
        check_answer(Span, '{"start": 2, "end": 1}')
    assert error.value.text == '{"start": 2, "end": 1}'


def test_strict_and_demanded_calls_are_checked_even_without_llguidance(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    bad = '{"a": [1, 1]}'
    strict = {"parameters": UNIQUE, "strict": True}
    assert not ReplyCheck(TOKENIZER, CallRules(QWEN_JSON, {"f": {"parameters": UNIQUE}}), Options()).is_needed
    assert check_calls(strict, finished(calls=[("free", bad), ("f", "{}")]), schema={"type": "array"}) is None
    assert check_calls(strict, finished("Just text.")) is None
    assert check_calls(strict | {"strict": False}, finished(calls=[("f", bad)]), required=True) is None
    for function, required in (strict, False), ({"parameters": UNIQUE}, True), ({"strict": True}, False):
        with pytest.raises(SchemaError, match="call of 'f' breaks") as error:
            check_calls(function, finished(reason="length", calls=[("f", "{}"), ("f", bad)]), required)
        assert error.value.text == bad


def test_a_demanded_call_must_come():
    with pytest.raises(SchemaError, match="demanded"):
        check_calls({}, finished("<tool_call>{", stop_string='"'), required=True)


def test_a_malformed_schema_fails_only_a_strict_call():
    function = {"parameters": {"type": "dict"}}
    assert check_calls(function, finished(calls=[("f", "{}")]), required=True) is None
    with pytest.raises(SchemaError, match="cannot be checked"):
        check_calls(function | {"strict": True}, finished(calls=[("f", "{}")]))


def test_no_reference_reaches_the_network_or_the_disk(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for uri in (tmp_path / "any.json").as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/any.json":
            for schema in {"if": {"$ref": uri}}, {"$schema": uri, "$dynamicRef": uri}:
                with pytest.raises(SchemaError, match=r"cannot be checked.*Unresolvable"):
                    check_answer(schema, "1")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_deep_answers_and_recursive_unions_are_cheap():
    options = [{"properties": {"of": {"$ref": "#"}, "op": {"const": op}}} for op in "abcde"]
    assert check_answer({"anyOf": options}, '{"of": ' * 300 + "{}" + ', "op": "e"}' * 300)
    assert check_answer({"uniqueItems": True}, json.dumps([{"a": number} for number in range(20_000)]))
    with pytest.raises(SchemaError, match="cannot be checked"):
        check_answer({"if": {"$ref": "#"}}, "1")
    with contextlib.suppress(SchemaError):  # how deep Python can read depends on its version
        assert check_answer({}, "[" * 4000 + "]" * 4000)


def test_a_pattern_that_gives_up_is_no_mismatch():
    with pytest.raises(SchemaError, match=r"cannot be checked|breaks"):
        check_answer({"not": {"pattern": r"^(a+)+(?=b)\1$|^a+$"}}, json.dumps("a" * 50))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_a_helper_of_its_own():
    check_answer({}, "1")
    parents = {helper.process.pid for helper in validation._helpers._idle}
    if not (child := os.fork()):
        try:
            check_answer({}, "1")
            os._exit(validation._helpers._idle[-1].process.pid in parents)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert check_answer({}, "2") == 2 and validation._helpers._idle[-1].process.pid in parents


def test_a_check_that_takes_too_long_is_an_error(monkeypatch):
    monkeypatch.setattr(validation, "MAX_CHECK_SECONDS", 0.2)
    with pytest.raises(SchemaError, match=r"cannot be checked.*0\.2 seconds"):
        check_answer(*BACKTRACKING)
    monkeypatch.undo()
    assert check_answer({}, "1") == 1


def test_slow_checks_of_async_streams_fill_no_pool(monkeypatch):
    entered, release = [], threading.Event()
    monkeypatch.setattr(ReplyCheck, "__call__", lambda *_: entered.append(1) or release.wait(60))

    async def read(engine, **options):
        return [chunk async for chunk in engine.astream("Mira", max_tokens=1, **options)]

    async def main(engine):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        slow = [asyncio.create_task(read(engine, json_schema={})) for _ in range(3)]
        while len(entered) < 3:
            await asyncio.sleep(0.01)
        assert await read(engine) and len(entered) == 3
        release.set()
        await asyncio.gather(*slow)

    with dotspec.load("fable", threads=1, backend="numpy") as engine:
        asyncio.run(asyncio.wait_for(main(engine), 50))


def test_a_slow_check_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(validation, "MAX_CHECK_SECONDS", 300)
    asked, ask = [], validation._HelperProcess.ask
    monkeypatch.setattr(
        validation._HelperProcess, "ask", lambda helper, *given: asked.append(helper) or ask(helper, *given)
    )
    slow = threading.Thread(target=pytest.raises, args=(SchemaError, check_answer, *BACKTRACKING))
    slow.start()
    while not asked:
        slow.join(0.01)
    assert check_answer({}, "1") == 1
    assert slow.is_alive()
    asked[0].process.kill()
    slow.join()
