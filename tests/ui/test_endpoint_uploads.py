"""Images and PDFs that a page sends, on both protocols."""

import base64
import json

import pytest

from tests.support.front_ends import PDF, PNG, Site
from tests.support.refunds import Refunds
from turnstate import Media
from turnstate.testing import say

SVG = "data:image/png;base64," + base64.b64encode(b"<svg></svg>").decode()


@pytest.mark.parametrize("file", [PNG, PDF])
@pytest.mark.parametrize("text", ["See.", ""])
async def test_a_file_reaches_the_model_and_is_shown_again(wire, chat, store, file, text):
    chat.play([say("Seen.")])
    site = Site(wire, chat.agent(store=store))
    for _ in range(2):
        assert site.ends_normally(await site.upload(file.url, text=text, name=file.name))
    (request,) = chat.requests
    assert file.base64 in json.dumps(request.body)
    assert (await site.latest()).transcript[0].media == [file]
    shown = await site.reload()
    assert file.base64 in shown and file.name in shown


async def test_another_file_under_a_used_id_is_no_repeat(wire, chat):
    chat.play([say("Seen.")])
    site = Site(wire, chat.agent())
    assert [(await site.upload(x.url)).status_code for x in (PNG, PDF)] == [200, 409]


async def test_the_content_says_the_type_and_a_name_is_one_line(wire, chat):
    chat.play([say("Seen.")])
    site = Site(wire, chat.agent())
    await site.upload(f"data:text/html;base64,{PNG.base64}", name="a\nb" + "c" * 300)
    (file,) = (await site.latest()).transcript[0].media
    assert file == Media("image/png", PNG.base64, "a b" + "c" * 252)


async def test_an_address_is_refused_and_not_fetched(wire, chat):
    site = Site(wire, chat.agent())
    response = await site.upload(f"{chat.base_url}/vase.png")
    assert (response.status_code, "No address is fetched" in response.text) == (400, True)
    assert (chat.requests, chat.other_requests) == ([], [])


@pytest.mark.parametrize(
    ("urls", "settings", "status", "cause"),
    [
        ([SVG], {}, 400, "PNG, JPEG, GIF or WebP"),
        (["data:image/png;base64,"], {}, 400, "PNG, JPEG, GIF or WebP"),
        ([PNG.url + "é"], {}, 400, "not base64"),
        (["data:image/png,abc"], {}, 400, "in base64"),
        ([7], {}, 400, "in base64"),
        ([PNG.url] * 6, {}, 413, "5 files at most"),
        ([PNG.url], {"max_files": 0}, 413, "no files"),
    ],
)
async def test_a_bad_file_is_refused_with_its_cause(wire, chat, urls, settings, status, cause):
    site = Site(wire, chat.agent(), **settings)
    response = await site.upload(*urls)
    assert response.status_code == status and cause in response.text, response.text
    assert await site.agent.runs.find() == []


async def test_a_file_that_the_model_cannot_take_is_refused(wire, ollama):
    response = await Site(wire, ollama.agent()).upload(PDF.url)
    assert (response.status_code, "cannot carry a PDF" in response.text) == (400, True)


async def test_a_yes_with_a_file_confirms_nothing(wire, chat):
    shop = Refunds(chat)
    site = Site(wire, shop.agent)
    await site.send("refund A", "m0")
    assert site.ends_normally(await site.upload(PNG.url, text="yes"))
    assert shop.paid == []


async def test_a_file_that_the_application_sent_is_not_shown(wire, chat):
    chat.play([say("Seen.")])
    site = Site(wire, chat.agent())
    await site.agent.run(["Check this.", PNG], conversation="ann-1")
    shown = await site.reload()
    assert "Check this." in shown and PNG.base64 not in shown


async def test_a_file_of_a_replaced_message_goes_with_its_conversation(wire, chat, tmp_path):
    def is_on_disk():
        return any(PNG.base64.encode() in file.read_bytes() for file in tmp_path.glob("runs.db*"))

    chat.play([say("Seen.")])
    site = Site(wire, chat.agent(store=tmp_path / "runs.db"))
    await site.upload(PNG.url)
    assert site.ends_normally(await site.redo("No picture."))
    assert PNG.base64 not in json.dumps(chat.requests[-1].body) + await site.reload()
    assert is_on_disk()
    await site.agent.conversations.delete("ann-1")
    assert not is_on_disk()
