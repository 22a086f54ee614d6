"""The least that a grpcio server can spend on a message of `StreamText`.

It has one task a call, parses nothing, and answers every message with the same ready bytes. It runs
on the same event loop and under the same scheduling policy as Recurra.
"""

import gc
import os

import grpc
import uvloop

from recurra.core.limits import GC_THRESHOLD
from recurra.v1 import inference_pb2 as pb

ANSWER = pb.StreamTextResponse(
    final=[pb.Token(text="word", start=1000, end=1004, label="NOUN", score=0.5)]
).SerializeToString()


async def echo(_, context):
    while await context.read() is not grpc.aio.EOF:
        await context.write(ANSWER)


async def serve():
    server = grpc.aio.server(options=[("grpc.http2.bdp_probe", 0)])
    methods = {"StreamText": grpc.stream_stream_rpc_method_handler(echo)}
    service = pb.DESCRIPTOR.services_by_name["Inference"].full_name
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    uvloop.run(serve())
