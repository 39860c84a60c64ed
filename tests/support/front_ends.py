"""The endpoints as their tests reach them, with the same words for both protocols."""

import json

import httpx2
from fastapi import FastAPI

from turnstate import Media, ui

PNG = Media(
    "image/png",
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg==",
    "vase.png",
)
PDF = Media.from_bytes(b"%PDF-1.4\n%%EOF\n", "application/pdf", "bill.pdf")


class AgUi:
    make = staticmethod(ui.ag_ui)

    def body(self, conversation, messages):
        return {"threadId": conversation, "runId": "r", "messages": messages}

    def said(self, role, text, id):
        return {"id": id, "role": role, "content": text}

    def upload(self, text, urls, name):
        source = [{"type": "url", "value": url} for url in urls]
        files = [{"type": "image", "source": x, "metadata": {"filename": name}} for x in source]
        return self.said("user", [{"type": "text", "text": text}, *files], "m1")

    def redo(self, text, id):
        return {"messages": [self.said("user", text, id)], "forwardedProps": {"redo": True}}

    def decision(self, id, approved):
        entry = {"interruptId": id, "status": "resolved", "payload": {"approved": approved}}
        return {"resume": [entry]}

    def result(self, id, value, error=None):
        message = {"id": "t", "role": "tool", "toolCallId": id, "content": value, "error": error}
        return {"messages": [message]}

    def is_normal(self, event):
        return event.get("outcome") == {"type": "success"}


class Vercel:
    make = staticmethod(ui.vercel)

    def body(self, conversation, messages):
        return {"id": conversation, "messages": messages}

    def said(self, role, text, id):
        return {"id": id, "role": role, "parts": [{"type": "text", "text": text}]}

    def upload(self, text, urls, name):
        files = [{"type": "file", "url": url, "filename": name} for url in urls]
        return {"id": "m1", "role": "user", "parts": [*files, {"type": "text", "text": text}]}

    def redo(self, text, id):
        return {"messages": [self.said("user", text, id)], "trigger": "regenerate-message"}

    def decision(self, id, approved):
        return self._part(state="approval-responded", approval={"id": id, "approved": approved})

    def result(self, id, value, error=None):
        state = "output-error" if error else "output-available"
        return self._part(state=state, toolCallId=id, output=value, errorText=error)

    def _part(self, **fields):
        parts = [{"type": "tool-x", **fields}]
        return {"messages": [{"id": "a", "role": "assistant", "parts": parts}]}

    def is_normal(self, event):
        return event.get("finishReason") == "stop"


async def by_name(request, conversation):
    if not conversation.startswith(user := request.headers["x-user"]):
        raise PermissionError
    return user


class Site:
    def __init__(self, wire, agent, authorize=by_name, **settings):
        self.wire, self.agent, app = wire, agent, FastAPI()
        app.mount("/chat", wire.make(agent, authorize=authorize, **settings))
        self.http = httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app, raise_app_exceptions=False),
            base_url="http://shop.test/chat/",
            headers={"x-user": "ann", "content-type": "application/json"},
        )

    async def post(self, fields=(), conversation="ann-1", **headers):
        body = self.wire.body(conversation, []) | dict(fields)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return await self.http.post("", content=json.dumps(body), headers=headers)

    async def send(self, text="Hi.", id="m1", **options):
        return await self.post({"messages": [self.wire.said("user", text, id)]}, **options)

    async def upload(self, *urls, text="See.", name="vase.png"):
        return await self.post({"messages": [self.wire.upload(text, urls, name)]})

    async def redo(self, text="Hi.", id="m1", **options):
        return await self.post(self.wire.redo(text, id), **options)

    async def stop(self, user="ann"):
        return await self.http.post("stop", json={"id": "ann-1"}, headers={"x-user": user})

    async def reload(self):
        """Return all that a page gets as it loads."""
        if isinstance(self.wire, Vercel):
            return (await self.http.get("ann-1/messages")).text
        return (await self.post()).text

    async def latest(self):
        return (await self.agent.conversations.get("ann-1")).runs[-1]

    async def waiting(self):
        await self.send()
        return (await self.latest()).waiting[0].id

    def ends_normally(self, response):
        lines = [x[6:] for x in response.text.splitlines() if x.startswith("data: {")]
        return self.wire.is_normal(json.loads(lines[-1]))
