import json

import snugfit

TRAIN = """text,label
w1 w2 w3,cat
w4,dog
w1  w2 w3,cat
w4,cat
w5 w5 w5 w5 w5 w5 w5 w5,Dog
,dog
w6 {},cat
""".format("x" * 300)


def test_findings_name_their_lines(command, model_folder, tmp_path):
    (tmp_path / "train.csv").write_text(TRAIN)
    (tmp_path / "valid.csv").write_text("text,label\nw9,bird\nw4,dog\n")
    job = ["check", tmp_path / "train.csv", "--valid", tmp_path / "valid.csv"]
    job += ["--model", model_folder(), "--max-length", 8]
    found = json.loads(command(*job, "--json", "--show", 1).out)
    assert (found["rows"], found["skipped"], found["cut"]) == (6, 1, 1)
    assert (found["duplicates"], found["conflicts"], found["overlap"]) == (1, 1, 1)
    assert found["labels"] == {"Dog": 1, "cat": 4, "dog": 1}
    assert found["examples"] == [{"text": "w1 w2 w3", "label": "cat"}]
    assert sum(part["rows"] for part in found["histogram"]) == 6
    assert (found["longest_rows"][0]["length"], found["longest_rows"][0]["place"]) == (10, "line 6")
    assert found["problems"] == [
        "Skipped a row that has no text: line 7",
        "These look like one label, but count as several: 'Dog', 'dog'.",
        "--max-length 8 cuts 1 of 6 rows.",
        "A word of 300 characters is on line 8.",
        "Duplicate rows: 1, such as line 2 and line 4.",
        "Rows whose text has another label elsewhere: 1, such as line 3 and line 5.",
        "Validation rows whose text is trained on: 1, such as line 3 and line 3.",
        "Labels that only validation has: 'bird'.",
    ]
    shown = command(*job).out
    assert all(problem in shown for problem in found["problems"]) and "█" in shown


def test_overlap_across_a_validation_column():
    rows = [
        ("same words", "a", 0),
        ("other words", "b", 0),
        ("same words", "a", 1),
        ("new", "b", 1),
    ]
    assert snugfit.check(rows, text=0, label=1, valid_column=2).overlap == 1


def test_text_cannot_steer_the_terminal(command, write_csv):
    shown = command("check", write_csv([{"text": "\x1b[2J [red]x", "label": "[/bold]"}])).out
    assert "\x1b" not in shown and "\\x1b[2J [red]x" in shown and "[/bold]" in shown


def test_a_column_file_is_not_trained_as_a_classifier(command, model_folder, tmp_path):
    (tmp_path / "rows.conll").write_text("w1 O\nw2 B-X\n")
    refused = command(
        "train",
        tmp_path / "rows.conll",
        "--model",
        model_folder(),
        "--task",
        "classify",
        "--out",
        tmp_path / "m",
    )
    assert refused.status == 2 and "tagged words" in refused.err
