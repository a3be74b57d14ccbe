"""OpenAI's requests and replies, for `mpt serve` and for the endpoint of episodes. It knows no engine."""
