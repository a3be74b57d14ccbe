import pickle

from mpt.errors import MAX_MESSAGE_CHARACTERS, UsageError


def test_outside_text_cannot_drive_the_terminal():
    error = UsageError("model_type \x1b[2J\x9b1m\r\u202e\ud800 é\nis unknown")
    assert str(error) == "model_type \\x1b[2J\\x9b1m\\r\\u202e\\ud800 é\nis unknown"
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_long_message_keeps_its_cause_and_its_remedy():
    message = str(UsageError(f"a.jsonl, line 3: {'x' * 10**6}. Set data.columns."))
    assert len(message) < MAX_MESSAGE_CHARACTERS
    assert message.startswith("a.jsonl, line 3: xxx")
    assert message.endswith("xxx. Set data.columns.")
