"""The baseline for `plywise serve`: a minimal FastAPI endpoint that calls `policy.act`."""

import socket
import sys

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

import plywise

policy, app = plywise.load(sys.argv[1], "latest"), FastAPI()


class ActRequest(BaseModel):
    observation: list[float]


# An async endpoint avoids a thread per request, and is faster than a synchronous one.
@app.post("/act")
async def act(request: ActRequest):
    return {"action": policy.act(request.observation), "version": 0}


policy.act([0.0] * 4)
listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(f"at http://127.0.0.1:{listener.getsockname()[1]}/act", file=sys.stderr, flush=True)
uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False)).run([listener])
