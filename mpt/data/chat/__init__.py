"""Chats, from the messages that users write to the tokens that a model reads. `ChatRenderer` is the way in."""
