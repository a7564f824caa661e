import json

import pytest

from benchmarks.musique import FILE, f1, main, read_questions
from tests.tiny import write_tiny_model
from tests.train.evaluation.test_evaluation import FLAGS


@pytest.mark.parametrize(
    ("answer", "truths", "want"),
    [
        ("The stanley HALL.", ["G. Stanley Hall", "Stanley Hall"], 1),
        ("It was Hall", ["Stanley Hall"], 0.4),
        ("Hall Hall Hall", ["Hall"], 0.5),
        ("", ["Hall"], 0),
    ],
)
def test_f1(answer, truths, want):
    assert f1(answer, truths) == pytest.approx(want)


def test_passages_are_history_and_the_question_comes_last(data):
    question = read_questions(data / "qa" / FILE)[0]
    *history, reply, last = messages = question.messages(with_passages=True)
    results = "".join(message["content"] for message in history if message["role"] == "tool")
    assert all(passage in results for passage in question.passages)
    assert reply["role"] == "assistant"
    assert question.text in last["content"]
    assert question.messages(with_passages=False) == [messages[0], last]


def test_each_policy_stands_beside_the_full_cache_and_no_passages(tmp_path):
    passages = [{"title": f"Town {index}", "paragraph_text": "It lies on a river."} for index in range(8)]
    items = [{"question": f"Where is {name}?", "answer": "river", "paragraphs": passages} for name in "AB"]
    (tmp_path / FILE).write_text(json.dumps(items))
    model, out = write_tiny_model(tmp_path / "tiny"), tmp_path / "out.json"
    main([f"--data={tmp_path}", f"--model={model}", f"--json={out}", "--policy=streaming", "--budget=32,2000", *FLAGS])
    unaided, full, pruned, roomy = rows = json.loads(out.read_text())
    assert [row["policy"] for row in rows] == ["no passages", "full", "streaming", "streaming"]
    assert unaided["peak_kv_bytes"] < pruned["peak_kv_bytes"] < full["peak_kv_bytes"]
    assert pruned["answers"] != full["answers"] == roomy["answers"]


def test_another_kind_of_file_is_refused(tmp_path, capsys):
    (tmp_path / FILE).write_text('[{"title": "a"}]')
    assert main([f"--data={tmp_path}", "--model=m"]) == 1
    assert "not a JSON list of MuSiQue questions" in capsys.readouterr().err
