"""What every kind of export must do. It is given one named "archive" that is empty."""

import pytest
import trio

from llmflow.exports.exports import AlreadyExported


async def check_contract(exports):
    assert (await exports.get("archive", "a/b"), await exports.keys("archive", "a/")) == (None, [])
    for key in ("a/b2", "a/b", "a/c/d", "z"):
        await exports.put("archive", key, key.encode())
    await exports.put("archive", "a/b", b"a/b")
    with pytest.raises(AlreadyExported):
        await exports.put("archive", "a/b", b"other")
    assert await exports.get("archive", "a/b") == b"a/b"
    assert await exports.keys("archive", "") == ["a/b", "a/b2", "a/c/d", "z"]
    assert await exports.keys("archive", "a/b") == ["a/b", "a/b2"]

    winners = []

    async def race(data):
        try:
            await exports.put("archive", "contested", data)
        except AlreadyExported:
            return
        winners.append(data)

    async with trio.open_nursery() as nursery:
        for number in range(4):
            nursery.start_soon(race, b"%d" % number)
    assert winners == [await exports.get("archive", "contested")]
