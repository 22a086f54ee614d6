"""Simulated users of the WebSocket, for `recurra.client.load.measure`."""

import aiohttp
import orjson


async def exchanges(stack, address, model, count, resumable=False):
    """Open `count` sockets. Each exchange sends some words, and waits for their answer."""
    connector = aiohttp.TCPConnector(limit=0)
    session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))

    async def start():
        url, sent = f"http://{address}/v1/models/{model}/stream", 0
        socket = await stack.enter_async_context(session.ws_connect(url))
        await socket.send_json({"config": {"resumable": resumable}})

        async def exchange(words, flush):
            nonlocal sent
            sent += 1
            message = {"words": words, "flush": True} if flush else {"words": words}
            await socket.send_frame(orjson.dumps(message), aiohttp.WSMsgType.TEXT)
            while (frame := orjson.loads((await socket.receive()).data)).get("answered") != sent:
                if "error" in frame:
                    raise SystemExit(frame["error"]["message"])

        return exchange

    return [await start() for _ in range(count)]
