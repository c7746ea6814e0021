"""Files of prompts, in the forms that people keep them."""

import pytest

from dotspec.errors import RequestError
from dotspec.inputs import read_prompts, read_text

RECORDS = '{"prompt": "One, two"}\n\n"Zoë"\n'


def read(tmp_path, name, text, encoding="utf-8-sig"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_prompts(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "One, two\r\n\r\nZoë\r\n"),
        ("a.json", '["One, two", "Zoë"]'),
        ("list.jsonl", '[\n"One, two",\n"Zoë"]'),
        ("a.JSON", '{"1": "One, two", "2": "Zoë"}'),
        *((name, RECORDS) for name in ("a.jsonl", "a.ndjson", "lines.json", "no-suffix")),
        ("mt.jsonl", '{"question_id": 81, "category": "x", "turns": ["One, two", "More"]}\n{"turns": ["Zoë"]}'),
        (
            "a.jsonl",
            '"One, two"\n{"messages": [{"role": "system", "content": "x"}, {"role": "user", "content": "Zoë"}]}',
        ),
        ("a.csv", 'act,prompt\r\na,"One, two"\r\n,\r\nb,Zoë\r\n'),
        ("a.csv", 'My prompts;\n\n"ID"; Prompt \n1;One, two\n2;Zoë\n'),
        ("a.csv", 'n, prompt\n1, "One, two"\n2, Zoë'),
        ("a.csv", "prompt\nOne, two\nZoë"),
        ("a.csv", '"One, two"\nZoë\n'),
        ("a.tsv", "prompt\tnote\nOne, two\tx\nZoë\n"),
    ],
)
def test_each_form_gives_the_same_prompts(tmp_path, name, text):
    assert read(tmp_path, name, text) == {"1": "One, two", "2": "Zoë"}


def test_a_cell_keeps_its_quotes_and_lines(tmp_path):
    assert read(tmp_path, "a.csv", 'prompt,n\n"Say ""hi""\r\ntwice",1\n') == {"1": 'Say "hi"\ntwice'}
    assert read(tmp_path, "a.tsv", 'prompt\tn\n"Hi" is a word\t1\n"a\tb"\t2\n') == {"1": '"Hi" is a word', "2": "a\tb"}
    assert read(tmp_path, "a.csv", "prompt\n" + "x" * 200_000) == {"1": "x" * 200_000}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", "[]", "no prompts"),
        ("a.json", '["a",\n]', "line [12] column"),
        ("a.json", '["a", 5]', "Prompt 2"),
        ("a.jsonl", '"a"\n\n\n{"prompt": \n', "line 4: It is not valid JSON"),
        ("a.jsonl", '"a"\n\n{"text": "b"}\n', 'line 3: .*"prompt"'),
        ("a.jsonl", '"a"\n\n"Zoë"\n', "line 3: .* 0xeb"),
        ("a.csv", 'id,prompt\n1,"two\nlines"\n2,\n', "line 4"),
        ("a.csv", "id,prompt\n1,One, two\n", "line 2: It has more cells"),
        ("a.csv", "id,question\n1,Why?\n", 'line 1: .*title its column "prompt"'),
        ("a.csv", 'prompt\nfine\n"open\nrest\n', "line 3: .*quote"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, text, cause):
    with pytest.raises(RequestError, match=cause):
        read(tmp_path, name, text, "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text", ["Hi", '<meta charset="gbk"> Zoë', "a +AGE- ~{b~}", "Привет, мир", "é, " * 9000], ids=range(5)
)
def test_short_long_and_misleading_text_is_read_as_saved(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(str(tmp_path / "a.txt")) == text
