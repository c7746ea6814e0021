"""JSON-Schema-Test-Suite, from a clone of https://github.com/json-schema-org/JSON-Schema-Test-Suite.

DOTSPEC_SCHEMA_SUITE=JSON-Schema-Test-Suite pytest -m oracle tests/constraints/test_schema_suite.py
"""

import json
import os
from pathlib import Path

import pytest

from dotspec import RequestError, SchemaError
from tests.constraints.test_validation import check_answer
from tests.fixtures.random_grammars import matches

SUITE = os.environ.get("DOTSPEC_SCHEMA_SUITE")
pytestmark = [pytest.mark.oracle, pytest.mark.skipif(not SUITE, reason="DOTSPEC_SCHEMA_SUITE is not set")]

DRAFTS = {
    "draft4": "http://json-schema.org/draft-04/schema#",
    "draft6": "http://json-schema.org/draft-06/schema#",
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2019-09": "https://json-schema.org/draft/2019-09/schema",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}


def is_success(schema, text):
    try:
        check_answer(schema, text)
    except SchemaError:
        return False
    return True


def wrong_verdicts(draft):
    """The instances that the mask lets through and the check then misjudges."""
    for path in sorted(Path(SUITE, "tests", draft).rglob("*.json")):
        for group in json.loads(path.read_bytes()):
            if not isinstance(group["schema"], dict):
                continue
            schema = {"$schema": DRAFTS[draft]} | group["schema"]
            for test in group["tests"]:
                text = json.dumps(test["data"], ensure_ascii=False)
                try:
                    (allowed,) = matches("json_schema", schema, text)
                except (RequestError, UnicodeEncodeError):
                    continue
                valid = test["valid"] and "only an annotation by default" not in test["description"]  # formats count
                if allowed and is_success(schema, text) != valid:
                    yield path.name, group["description"], test["description"]


@pytest.mark.parametrize("draft", DRAFTS)
def test_no_invalid_instance_is_a_success_and_no_valid_one_an_error(draft):
    assert Path(SUITE, "tests", draft, "ref.json").exists()
    assert list(wrong_verdicts(draft)) == []
