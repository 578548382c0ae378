"""A published port: forward.py ADDRESS PORT TO_ADDRESS TO_PORT"""

import asyncio
import sys
from contextlib import closing, suppress


async def copy(reader, writer):
    with suppress(OSError), closing(writer):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def main(address, port, to_address, to_port):
    async def connect(reader, writer):
        with suppress(OSError), closing(writer):
            answers, requests = await asyncio.open_connection(to_address, to_port)
            await asyncio.gather(copy(reader, requests), copy(answers, writer))

    await (await asyncio.start_server(connect, address, port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
