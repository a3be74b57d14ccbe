"""What episodes tell the console. Thousands of them meet the same trouble, so each topic is said once."""

from collections.abc import Callable


class Notices:
    def __init__(self, say: Callable[[str], None] | None = None) -> None:
        self._say = say
        self._topics: set[str] = set()

    def say_once(self, text: str, topic: str = "") -> None:
        """Without a `topic`, the text is its own."""
        topic = topic or text
        if self._say and topic not in self._topics:
            self._topics.add(topic)
            self._say(text)
