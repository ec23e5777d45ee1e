"""The gateway's public keys over plain HTTP, for services that have no identity here."""

from aiohttp import web

from strongroom_host.broker.keys import tokens
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.settings.broker import Settings
from strongroom_proto.errors import Code, StrongroomError


async def publish(settings: Settings, own_keys: Keys) -> web.AppRunner:
    async def keys(_: web.Request) -> web.Response:
        return web.Response(text=tokens.jwks(own_keys.committed), content_type="application/json")

    (app := web.Application()).router.add_get("/.well-known/jwks.json", keys)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    try:
        await web.TCPSite(runner, *settings.jwks_host_and_port).start()
    except OSError:
        message = f"The broker cannot listen on {settings.jwks_listen}."
        raise StrongroomError(
            Code.UNSUPPORTED, message, "Change `jwks_listen` in broker.toml."
        ) from None
    return runner
