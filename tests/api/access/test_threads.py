"""Slow preparation of one tenant's requests leaves threads for the others."""

import asyncio
import threading
from types import SimpleNamespace

from bonsaiq.api.access.auth import Caller
from bonsaiq.api.access.config_file import Key, Limits
from bonsaiq.api.service import Service

SETTINGS = SimpleNamespace(no_auth=False, port=0, config=None, suffix_reuse=False)


def test_a_front_ends_users_cannot_take_every_thread():
    key, released = Key(sha256="0" * 64, tenant="web", front_end=True), threading.Event()

    async def scenario():
        service = Service(None, SETTINGS, None)
        users = [Caller("web", Limits(), key, f"user {number}") for number in range(50)]
        flood = asyncio.gather(*(service.compute(user, released.wait) for user in users))
        await asyncio.sleep(0)
        try:
            assert await asyncio.wait_for(service.compute(Caller("bob", Limits()), str, 1), 10) == "1"
        finally:
            released.set()
            await flood
            await service.close()

    asyncio.run(scenario())
