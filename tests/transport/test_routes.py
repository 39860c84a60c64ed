"""The SDKs' cloud clients, against mocks of their URLs and framing."""

import base64
import json
import struct
import zlib

import anthropic
import openai
import pytest

from tests.support.shop import quick
from turnstate import Agent
from turnstate.testing import call, say
from turnstate.testing.server import Answer, LoopbackServer
from turnstate.testing.wire import WIRES, Turn


def aws_frame(headers, payload):
    fields = b"".join(
        bytes([len(k)]) + k.encode() + b"\x07" + struct.pack(">H", len(v)) + v.encode()
        for k, v in headers.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(fields) + len(body), len(fields))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + fields + body
    return message + struct.pack(">I", zlib.crc32(message))


def as_aws(frame):
    data = base64.b64encode(frame.partition(b"data: ")[2].strip()).decode()
    return aws_frame({":message-type": "event", ":event-type": "chunk"}, {"bytes": data})


class Cloud:
    def __init__(self):
        self.requests, self.spoil = [], lambda frames: frames
        self.server = LoopbackServer(self.respond)

    def respond(self, method, path, headers, data):
        self.requests.append((path, headers, json.loads(data)))
        step = say("Paid.") if b"paid 5" in data else call("pay", cents=5)
        frames = WIRES[self.protocol].render(step, Turn(len(self.requests), 10, 10)).frames
        if "invoke" not in path:
            return Answer(200, {"content-type": "text/event-stream"}, frames)
        frames = self.spoil(list(map(as_aws, frames)))
        return Answer(200, {"content-type": "application/vnd.amazon.eventstream"}, frames)

    async def run(self, protocol, make, shop):
        self.protocol = protocol
        async with make(self.server.url) as client:
            agent = Agent(f"{protocol}:m", client=client, tools=shop.tools, limits=quick(retries=1))
            return await agent.run("Go.")


@pytest.fixture
def cloud():
    yield (cloud := Cloud())
    cloud.server.stop()


def bedrock(url):
    keys = {"aws_access_key": "a", "aws_secret_key": "s", "aws_region": "us-east-1"}
    return anthropic.AsyncAnthropicBedrock(base_url=url, **keys)


def vertex(url):
    return anthropic.AsyncAnthropicVertex(
        base_url=url, region="r", project_id="p", access_token="t"
    )


def foundry(url):
    return anthropic.AsyncAnthropicFoundry(base_url=f"{url}/anthropic/", api_key="k")


def azure(url):
    return openai.AsyncAzureOpenAI(azure_endpoint=url, api_key="k", api_version="v")


@pytest.mark.parametrize(
    ("protocol", "make", "path", "credential"),
    [
        ("messages", bedrock, "/model/m/invoke-with-response-stream", "AWS4-HMAC-SHA256"),
        (
            "messages",
            vertex,
            "/projects/p/locations/r/publishers/anthropic/models/m:streamRawPredict",
            "Bearer t",
        ),
        ("messages", foundry, "/anthropic/v1/messages", "k"),
        ("chat", azure, "/openai/deployments/m/chat/completions?api-version=v", "k"),
        ("responses", azure, "/openai/responses?api-version=v", "k"),
    ],
)
async def test_a_tool_loop(cloud, shop, protocol, make, path, credential):
    assert ((await cloud.run(protocol, make, shop)).output, shop.paid) == ("Paid.", [5])
    for sent_to, headers, body in cloud.requests:
        assert (sent_to, "cache_control" in body) == (path, False)
        assert headers.get("api-key", headers.get("authorization")).startswith(credential)


THROTTLED = {":message-type": "exception", ":exception-type": "throttlingException"}


@pytest.mark.parametrize(
    ("spoil", "state"),
    [
        (lambda frames: frames[:-1], "unknown_disconnect"),
        (lambda frames: [*frames[:-1], frames[-1][:-3]], "unknown_disconnect"),
        (lambda frames: [*frames[:-1], frames[-1][:-1] + b"?"], "unknown_disconnect"),
        (lambda frames: [*frames[:-1], aws_frame(THROTTLED, {"message": "Slow down."})], "failed"),
    ],
)
async def test_bedrocks_frames_when_they_break(cloud, shop, spoil, state):
    cloud.spoil = spoil
    outcome = await cloud.run("messages", bedrock, shop)
    assert (outcome.state, len(cloud.requests), shop.paid) == (state, 2, [])
