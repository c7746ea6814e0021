"""Files of prompts, in the forms that people keep them."""

import datetime
import zipfile

import openpyxl
import pytest

from dotspec.errors import RequestError
from dotspec.inputs import read_prompts, read_text, read_texts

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
        ("a.csv", "My prompts\n\nprompt\nOne, two\nZoë"),
        ("a.csv", "prompt\nOne, two\nZoë"),
        ("a.csv", "sep=;\nprompt;n;\n One, two ;1;\n;;\nprompt;n;\nZoe\u0308;2;\n"),
        ("a.csv", "id|Text\r1|One,\xa0two\r2|Zoë"),
        ("text.jsonl", '{"text": "One, two", "label": 1}\n{"text": "Zoë"}'),
        ("alpaca.json", '[{"instruction": "One, two", "input": "", "text": "x"}, {"instruction": "Zoë"}]'),
        (
            "sharegpt",
            '{"conversations": [{"from": "human", "value": "One, two"}, {"from": "gpt", "value": "x"}]}\n"Zoë"',
        ),
        ("a.txt", '{"url": "/completions", "body": {"prompt": "One, two"}}\n{"prompt": "Zoë", "messages": []}'),
        ("a.tsv", "prompt\tnote\nOne, two\tx\nZoë\n"),
    ],
)
def test_each_form_gives_the_same_prompts(tmp_path, name, text):
    assert read(tmp_path, name, text) == {"1": "One, two", "2": "Zoë"}


def test_a_cell_keeps_its_quotes_and_lines(tmp_path):
    assert read(tmp_path, "a.csv", 'prompt,n\n"Say ""hi""\r\ntwice",1\n') == {"1": 'Say "hi"\ntwice'}
    assert read(tmp_path, "a.tsv", 'prompt\tn\nSay "hi"\t1\n"a\tb"\t2\n') == {"1": 'Say "hi"', "2": "a\tb"}
    assert read(tmp_path, "a.csv", "prompt\n" + "x" * 200_000) == {"1": "x" * 200_000}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", "[]", "no prompts"),
        ("a.json", '["a",\n]', "line [12] column"),
        ("a.json", '{"version": "1", "data": ["a"]}', 'a list under "data"'),
        ("a.json", '["a", 5]', "Prompt 2"),
        ("a.jsonl", '"a"\n\n\n{"prompt": \n', "line 4: It is not valid JSON"),
        ("a.jsonl", '"a"\n\n{"question": "b"}\n', 'line 3: .*"prompt"'),
        ("a.jsonl", '"a"\n\n"Zoë"\n', "line 3: .* 0xeb"),
        ("a.csv", 'id,prompt\n1,"two\nlines"\n2,\n', "line 4"),
        ("a.csv", "id,prompt\n1,One, two\n", "line 2: It has more cells"),
        ("a.csv", "id,question\n1,Why?\n", 'no column "prompt". It starts with "id", "question"'),
        ("a.csv", "question\nWhy?\n", 'no column "prompt"'),
        ("a.csv", "question,kind\nWhy?,text\nHow?,image\n", 'no column "prompt"'),
        ("a.txt", "id\tquestion\n1\tWhy?\n", "a table's header"),
        ("a.txt", "```text\nWhy?\n```\n", "line 1: .* code fence"),
        ("a.tsv", 'prompt\tn\n"Hi" is a word\t1\n', "line 2, has a quote"),
        ("a.csv", "```\nprompt,id\nWhy?,1\n```\n", "code fence"),
        ("a.csv", "id,body\n1,Why?\n", 'no column "prompt"'),
        ("a.json", '// mine\n["a"]', "near `// mine"),
        pytest.param("a.jsonl", '{"prompt": "a", "b": ' + "[" * 500 + "]" * 500 + "}", "200 levels", id="deep"),
        ("a.xlsx", "prompt", "not an xlsx workbook"),
        ("a.parquet", "PAR1", "does not read .parquet"),
        ("a.csv", 'prompt\nfine\n"open\nrest\n', "line 3, has a quote"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, text, cause):
    with pytest.raises(RequestError, match=cause):
        read(tmp_path, name, text, "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text", ["Hi there", '<meta charset="gbk"> Zoë', "a +AGE- ~{b~}", "Привет, мир", "é, " * 9000], ids=range(5)
)
def test_short_long_and_misleading_text_is_read_as_saved(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(str(tmp_path / "a.txt")) == text


@pytest.mark.parametrize(
    "text",
    [
        "Zoë",
        "A naïve question",
        "It’s fine",
        "Describe Émile the lynx",
        "£5, please",
        "“It’s 5 €” – wait…",
        "Größe",
        "São João",
    ],
)
@pytest.mark.parametrize("before", [0, 30_000])
def test_excels_western_csv_is_read_however_late_its_first_accent_comes(tmp_path, text, before):
    assert (
        read(tmp_path, "a.csv", "id;prompt\r\n" + "1;Hi\r\n" * before + f"2;{text}\r\n", "cp1252")[f"{before + 1}"]
        == text
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Очень хорошо", "cp1251"),
        ("质量太差了", "gbk"),
        ("良い商品です", "cp932"),
        ("Bardzo dobry produkt i szybka wysyłka", "cp1250"),
        ("Děkuji", "cp1250"),
        ("Kargo çok hızlı geldi", "cp1254"),
        ("Labai ačiū", "cp1257"),
        ("Très bon produit", "mac-roman"),
    ],
)
def test_another_code_page_is_not_taken_for_the_western_one(tmp_path, text, encoding):
    with pytest.raises(RequestError, match=r"line 2, is not UTF-8 .* Save it as UTF-8"):
        read(tmp_path, "a.csv", f"id,prompt\n1,{text}\n", encoding)


@pytest.mark.parametrize("between", [0, 30_000])
@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_joined_files_of_two_encodings_are_refused(tmp_path, encodings, between):
    parts = ("Schöne Grüße aus München\n".encode(encoding) for encoding in encodings)
    (tmp_path / "a.txt").write_bytes((b"Hi\n" * between).join(parts))
    with pytest.raises(RequestError, match="is not UTF-8 text: it has the byte 0xf6"):
        read_text(str(tmp_path / "a.txt"))


def test_alpacas_input_follows_its_instruction(tmp_path):
    assert read(tmp_path, "a.json", '{"instruction": "Add.", "input": "1, 2", "output": "3"}') == {"1": "Add.\n\n1, 2"}


def test_a_workbooks_cells_read_as_they_show(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the data"])
    sheet = book.create_sheet("data")
    for row in [], [None, "Prompt"], [None, 7], [None, 0.15], [None, 2.0], [None, datetime.date(2024, 2, 1)], []:
        sheet.append(row)
    sheet.append([None, "a_x000D_\nb"])
    sheet["B3"].number_format, sheet["B4"].number_format = "0000", "0%"
    book.save(tmp_path / "a.xlsx")
    assert list(read_prompts(str(tmp_path / "a.xlsx")).values()) == ["0007", "15%", "2", "2024-02-01", "a\nb"]
    book.create_sheet("more").append(["prompt"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(RequestError, match="on 'data' and 'more'"):
        read_prompts(str(tmp_path / "a.xlsx"))


def test_a_formula_gives_its_result_or_without_one_its_text(tmp_path):
    book = openpyxl.Workbook()
    for row in ["instruction", "input"], ["a"], ["=1+1"], [], ["b", '=""'], ["=) fine"]:
        book.active.append(row)
    book.save(tmp_path / "new.xlsx")
    results = {b"<f>1+1</f><v />": b"<f>1+1</f><v>2</v>", b'><f>""</f>': b' t="str"><f>""</f>'}
    with zipfile.ZipFile(tmp_path / "new.xlsx") as new, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as saved:
        for name in new.namelist():
            content = new.read(name).replace(b"<v></v>", b"<v />").replace(b"<v/>", b"<v />")
            for formula, with_result in results.items():
                content = content.replace(formula, with_result)
            saved.writestr(name, content)
    assert list(read_prompts(str(tmp_path / "saved.xlsx")).values()) == ["a", "2", "b", "=) fine"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "One\n\ntwo"),
        ("a.jsonl", '{"id": 1, "text": "One\\n\\ntwo"}\n{"text": ""}'),
        ("a.json", '["One\\n\\ntwo"]'),
        ("a.json", '[{"instruction": "Count.", "output": "One\\n\\ntwo", "text": "Below is"}]'),
        ("a", '{"conversations": [{"from": "human", "value": "Count."}, {"from": "gpt", "value": "One\\n\\ntwo"}]}'),
        ("a.csv", 'question,response\nCount.,"One\n\ntwo"'),
        ("a.csv", 'id,text\n1,"One\n\ntwo"'),
    ],
)
def test_the_text_to_learn_is_never_a_records_syntax(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_texts(str(tmp_path / name)) == ["One\n\ntwo"]


@pytest.mark.parametrize(("text", "cause"), [('{"text": ""}', "is empty"), ('{"body": "One"}', 'line 1: .*"body"')])
def test_records_without_a_text_to_learn_are_refused(tmp_path, text, cause):
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(RequestError, match=cause):
        read_texts(str(tmp_path / "a.jsonl"))
