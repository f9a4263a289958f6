"""Images, audio and video inside messages: the one part of a conversation that does not pass unchanged.

vLLM fetches any URL that it is given, and keeps media in a cache under the client's `uuid`, which the cache
salt does not cover. It classifies a part by its keys as well as by its `type`, so only keys are trusted here
(vllm/renderers/chat_utils.py, `_parse_chat_message_content_mm_part`).
"""

import hmac
import re
from typing import Any

import msgspec

from llmflow.errors import Refusal

MAX_MEDIA_PARTS = 4096

_URL_KEYS = ("image_url", "audio_url", "video_url")
# Stricter than a URL parser, so that no two parsers can disagree on the host.
_WEB_URL = re.compile(r"https?://([a-z0-9.-]+)(?::[0-9]+)?(?:[/?]|\Z)", re.IGNORECASE | re.ASCII)


class _TextPart(msgspec.Struct, gc=False):
    uuid: None = None
    image_url: None = None
    audio_url: None = None
    video_url: None = None


class _TextMessage(msgspec.Struct, gc=False):
    content: str | list[str | _TextPart] | None = None


_decode_plain_text = msgspec.json.Decoder(list[_TextMessage | str | int | list[int]] | str).decode


def scope_media(prompt: msgspec.Raw, salt: bytes, domains: frozenset[str]) -> msgspec.Raw:
    """Check the URLs in a conversation or a list of them, and make its media ids the tenant's own."""
    try:
        _decode_plain_text(prompt)
    except msgspec.ValidationError:
        pass
    else:
        return prompt
    conversations = msgspec.json.decode(prompt)
    changed = False
    for part in _media_parts(conversations):
        for key in _URL_KEYS:
            _check_url(part.get(key), key, domains)
        if salt and part.get("uuid") is not None:
            part["uuid"] = "llmf-" + hmac.digest(salt, str(part["uuid"]).encode(), "sha256").hex()
            changed = True
    return msgspec.Raw(msgspec.json.encode(conversations)) if changed else prompt


def _media_parts(conversations: Any) -> list[dict[str, Any]]:
    parts = []
    for item in conversations if isinstance(conversations, list) else ():
        for message in item if isinstance(item, list) else (item,):
            if isinstance(message, dict) and isinstance(content := message.get("content"), list):
                parts += [
                    part
                    for part in content
                    if isinstance(part, dict) and not part.keys().isdisjoint(_TextPart.__struct_fields__)
                ]
    if len(parts) > MAX_MEDIA_PARTS:
        raise Refusal(400, "too_much_media", f"A request may hold {MAX_MEDIA_PARTS} media parts. Send fewer.")
    return parts


def _check_url(value: Any, key: str, domains: frozenset[str]) -> None:
    url = value.get("url") if isinstance(value, dict) else value
    if url is None:
        return
    if isinstance(url, str):
        if url[:5].lower() == "data:":
            return
        if (found := _WEB_URL.match(url)) and found[1].lower() in domains:
            return
    hosts = f", or from {', '.join(sorted(domains))}" if domains else ""
    message = f"This model does not fetch that {key}. Send the content itself, as a data: URL{hosts}."
    raise Refusal(400, "media_url_not_allowed", message, key)
