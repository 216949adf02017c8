"""Finding a row's images and recordings, and their places in its messages.

A message has a typed part for each, or a tag such as `<image>` in its text. A part may hold the file's path or bytes.
Otherwise those are in a field beside the messages, in order.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

from launcher.data.dialogue import Message
from launcher.data.media.items import MARKER, NOUNS, Attachment
from launcher.data.parsing.fields import MISSING, is_empty, lookup, normal, outermost, structure
from launcher.data.rows import Dropped, Row
from launcher.errors import Refusal
from launcher.spec.schema import Medium, Source
from launcher.units import counted

_FIELD = re.compile(r"(image|audio|video)s?(_(url|path|file)s?)?")
# `datasets` names the files of a folder's metadata so.
_FILE_NAME = re.compile(r"(\w+_)?file_names?")
_SUFFIXES = {
    "image": (".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus"),
}
_PART = re.compile(r"image|audio|video|file|document|inline_?data", re.IGNORECASE)
_HOLDERS = (
    *("bytes", "data", "base64", "image", "audio", "url", "path"),
    *("image_url", "audio_url", "input_audio", "source", "inline_data", "inlineData"),
)
_SAID = {"image": "an image", "audio": "audio", "video": "a video"}

Listed = dict[Medium, list[Any]]
"""What the fields beside the messages hold."""


class NeedsTower(Exception):
    """The data has a medium that the model takes, and that `model.media` does not name yet."""

    def __init__(self, kind: Medium) -> None:
        self.kind = kind


@lru_cache(maxsize=1024)
def _medium_by_name(name: str) -> str | None:
    found = _FIELD.fullmatch(normal(name))
    return found[1] if found else None


def _medium_by_suffix(name: str, value: Any) -> str | None:
    if not _FILE_NAME.fullmatch(name):
        return None
    first = str(value[0] if isinstance(value, list) and value else value).lower()
    return next((kind for kind, suffixes in _SUFFIXES.items() if first.endswith(suffixes)), None)


def medium_of_part(kind: str, part: dict[str, Any]) -> str | None:
    """`image`, `audio`, `video` or `file`, unless the part is of some other kind."""
    for name in (kind, *(name for name in part if not is_empty(part[name]))):
        if found := (_PART.search if name == kind else _PART.match)(name):
            inline = part.get("inline_data") or part.get("inlineData")
            mime = inline.get("mime_type") or inline.get("mimeType") if isinstance(inline, dict) else None
            medium = str(mime or found[0]).lower().partition("/")[0]
            return medium if medium in _SAID else "file"
    return None


def _file_in(value: Any) -> Any:
    """The path, address or bytes, however deep they are wrapped. None if there are none."""
    if not isinstance(value, dict):
        return value.strip() if isinstance(value, str) else value
    for name in (name for name in _HOLDERS if not is_empty(value.get(name))):
        is_base64 = name in ("bytes", "data", "base64") and isinstance(value[name], str)
        return f"data:;base64,{value[name].rpartition(',')[2]}" if is_base64 else _file_in(value[name])
    return None


def text_alone(message: Message) -> Message:
    return replace(message, content=message.content.replace(MARKER, ""), media=()) if message.media else message


class RowMedia:
    """Reads the media of one source's rows: those of the `kinds` whose towers are loaded."""

    def __init__(
        self,
        source: Source,
        kinds: Sequence[Medium] = (),
        model_takes: Callable[[], Collection[str]] = tuple,
        is_scored: bool = False,
    ) -> None:
        self.kinds, self.model_takes, self.is_scored = kinds, model_takes, is_scored
        self.named: dict[str, str] = {name: kind for kind in NOUNS if (name := getattr(source, f"{kind}_field"))}
        self.seen: set[str] = set()
        self.bare_tags: dict[str, Refusal] = {}
        """In a source with no files, a tag is text. So the first is refused only once the source has shown some."""

    def _is_read(self, kind: str, place: str, row: Row, fix: str) -> bool:
        if kind in self.kinds:
            self.seen.add(kind)
            if kind in self.bare_tags:
                raise self.bare_tags[kind]
            return True
        if kind in self.model_takes():
            raise NeedsTower(cast(Medium, kind))
        if kind == "video" and self.model_takes():
            raise Refusal(f"{row.where}: there is a video in {place}, and video cannot be trained.", fix)
        return False

    def _dropped(self, kind: str, place: str) -> Dropped:
        trained = " and ".join(["text", *self.kinds])
        return Dropped(f"{_SAID.get(kind, 'a file')} in {place}, where only {trained} is trained")

    def of_part(self, kind: str, part: dict[str, Any], row: Row) -> Attachment:
        if not self._is_read(kind, "a message", row, "Give some of its frames as images, or remove the row."):
            raise self._dropped(kind, "a message")
        value = _file_in(part)
        return Attachment(cast(Medium, kind), part.get("index") if value is None else self._checked(value, kind, row))

    def _checked(self, value: Any, kind: str, row: Row) -> str | bytes:
        if not isinstance(value, str | bytes) or not value:
            raise Refusal(
                f"{row.where}: {_SAID[kind]} must be a path, an address or a file's bytes, and is {str(value)[:40]!r}."
            )
        return value

    def holders(self, fields: dict[str, Any]) -> dict[str, str]:
        """The fields that hold media, with their kinds. Beside `image`, an `image_url` only says where it is from."""
        found = {name: kind for name, kind in self.named.items() if lookup(fields, name) is not MISSING}
        for name in sorted(fields, key=len):
            kind = _medium_by_name(name) or _medium_by_suffix(name, fields[name])
            is_given = kind and not is_empty(fields[name]) and fields[name] is not False
            if kind and is_given and kind not in (*found.values(), *self.named.values()):
                found[name] = kind
        return found

    def take(self, fields: dict[str, Any], row: Row, drops: bool = True) -> tuple[Listed, list[str]]:
        """With the names of the fields that were read. `drops` leaves the row out for media that are not."""
        listed, names = Listed(), []
        for name, kind in self.holders(fields).items():
            if is_empty(value := structure(lookup(fields, name))):
                continue
            fix = f"Give some of its frames as images, or train without it: data.ignore_fields={name}"
            if self._is_read(kind, repr(name), row, fix):
                values = value if isinstance(value, list) else [value]
                listed[cast(Medium, kind)] = [self._checked(_file_in(each) or each, kind, row) for each in values]
                names.append(outermost(fields, name))
            elif drops and _medium_by_name(name):
                raise self._dropped(kind, repr(name))
        return listed, names

    def attach(self, messages: list[Message], listed: Listed, row: Row) -> list[Message]:
        """Gives each part and tag its file."""
        if not self.kinds:
            return messages
        for kind in self.kinds:
            files = listed.get(kind, [])
            if not any(each.kind == kind for message in messages for each in message.media):
                messages = self._with_places(messages, kind, len(files), row)
            messages = _with_files(messages, kind, files, row)
        for message in messages:
            if message.media and message.role in ("assistant", "system"):
                said = _SAID[message.media[0].kind]
                raise Refusal(f"{row.where}: the {message.role} message has {said}, which only a prompt's can.")
            if message.media and message.content.count(MARKER) != len(message.media):
                raise Refusal(f"{row.where}: the text has U+FDD0, which is not a character.", "Remove it.")
        return messages

    def _with_places(self, messages: list[Message], kind: Medium, files: int, row: Row) -> list[Message]:
        """Where the tags are. With no tags, the files open the first question, as in TRL."""
        tagged = [_with_tags_read(each, kind) if each.role in ("user", "tool") else each for each in messages]
        tags = sum(each.kind == kind for message in tagged for each in message.media)
        if tags and not files and kind not in self.seen:
            self.bare_tags.setdefault(kind, _mismatch(row, kind, tags, 0))
            return messages
        if tags or not files:
            return tagged
        first = next((at for at, message in enumerate(messages) if message.role == "user"), None)
        if first is None:
            raise Dropped("no prompt before the assistant's turn")
        return [*messages[:first], opened_with(messages[first], [Attachment(kind)] * files), *messages[first + 1 :]]


def opened_with(message: Message, media: Iterable[Attachment]) -> Message:
    media = tuple(media)
    return replace(message, content=MARKER * len(media) + message.content, media=media + message.media)


def _with_tags_read(message: Message, kind: Medium) -> Message:
    tag, others = f"<{kind}>", iter(message.media)
    if tag not in message.content:
        return message
    places = re.findall(f"{MARKER}|{tag}", message.content)
    media = tuple(Attachment(kind) if place == tag else next(others, None) for place in places)
    return replace(message, content=message.content.replace(tag, MARKER), media=tuple(filter(None, media)))


def _mismatch(row: Row, kind: Medium, places: int, files: int) -> Refusal:
    return Refusal(
        f"{row.where}: the messages have {counted(places, 'place')} for {_SAID[kind]}, and the row gives "
        f"{counted(files, NOUNS[kind])}.",
        f"Each <{kind}> tag or part needs one. If another field holds them, set data.{kind}_field.",
    )


def _with_files(messages: list[Message], kind: Medium, files: list[Any], row: Row) -> list[Message]:
    own = [each for message in messages for each in message.media if each.kind == kind]
    open_places = [each for each in own if not isinstance(each.value, str | bytes)]
    if not open_places and len(files) in (0, len(own)):  # a list may repeat what the parts hold
        return messages
    numbers = [at if each.value is None else each.value for at, each in enumerate(open_places)]
    if set(numbers) != set(range(len(files))):
        raise _mismatch(row, kind, len(open_places) or len(own), len(files))
    values = (files[number] for number in numbers)

    def filled(each: Attachment) -> Attachment:
        return each._replace(value=next(values)) if each in open_places else each

    return [replace(message, media=tuple(map(filled, message.media))) for message in messages]
