"""What the engine takes from a model's chat template."""

from tests.chat.helpers import HELLO
from tests.model.oracle import edit_json
from tests.serve.http.support import Script
from tests.tiny import write_tiny_model


def test_a_base_models_chat_reply_ends_with_its_turn(start, tmp_path, monkeypatch):
    folder = write_tiny_model(tmp_path, eos_token_id=256)
    edit_json(folder / "generation_config.json", eos_token_id=256)
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    engine = start(folder)
    script = Script(engine)
    monkeypatch.setattr(engine.chat, "grammar", script.grammar)
    script.say(*["Hi.<|im_end|>user<|endoftext|>"] * 2)
    replies = [engine.submit(prompt).result() for prompt in (HELLO, "Hello")]
    assert [(reply.content, reply.finish_reason) for reply in replies] == [("Hi.", "stop"), ("Hi.user", "stop")]


def test_a_template_with_no_prune_points_is_reported_at_start(start, tmp_path, caplog):
    start()
    assert "nothing will be evicted" not in caplog.text
    folder = write_tiny_model(tmp_path)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    start(folder)
    assert "nothing will be evicted" in caplog.text
