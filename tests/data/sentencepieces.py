import sentencepiece


def train_sentencepiece(folder, kind):
    """Writes a small `tokenizer.model` into the folder, and returns its path."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["pack my box with five dozen jugs"] * 9),
            model_writer=file,
            model_type=kind,
            vocab_size=290,
            hard_vocab_limit=False,
            byte_fallback=True,
            minloglevel=2,
        )
    return folder / "tokenizer.model"
