"""The report and the Mermaid output, in a real Chromium."""

import os
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from devtools import browser
from devtools.diagrams import MACHINES, lost_run
from devtools.programs import CACHE, install
from tests.support.nasty import NASTY, nasty_machine
from turnstate import diagram, report, tool
from turnstate.testing import call, cut, end_with, say

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(not browser.PROGRAM, reason="NOT TESTED IN A BROWSER: install chromium"),
]
ATTACK = "</pre></title><script>document.title='hit'</script><img src=x>{{ 7*7 }}\u202e"


@pytest.fixture
def page():
    with browser.chromium_page() as page:
        page.problems = []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("console", lambda message: page.problems.append(message.text))
        page.on("request", lambda r: r.url.startswith("file:") or page.problems.append(r.url))
        yield page
        assert not page.problems


def show(page, outcome, folder):
    (path := folder / "run.html").write_text(report(outcome), encoding="utf-8")
    page.goto(path.as_uri())


def lit(page):
    return [text.split()[0] for text in page.locator("svg .node.lit").all_text_contents()]


def test_stepping_through_a_lost_run(page, tmp_path):
    show(page, lost_run(), tmp_path)
    summary = page.inner_text(".summary")
    assert "Whether the model finished in attempts 3, 4" in summary
    assert "issue_refund ran and succeeded" in summary
    assert "Unconfirmed" in page.inner_text("#attempt-3")
    assert "req_3" in page.inner_text("#attempt-3")
    assert lit(page) == ["unknown_disconnect", "refunded"]
    page.keyboard.press("Home")
    assert lit(page) == ["generating", "unverified"]
    page.keyboard.press("ArrowRight")
    assert lit(page) == ["pending_tool", "unverified"]
    page.click("#back")
    assert lit(page)[0] == "generating"
    page.click("#timeline li:has-text('stream_lost') >> nth=0")
    assert lit(page)[0] == "backing_off"


def test_light_and_dark(page, tmp_path):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    show(page, lost_run(), tmp_path)
    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.click("#theme")
    assert background() == light


def test_text_stays_text(page, chat, tmp_path):
    @tool(effect="read")
    def go(text: str):
        return text

    chat.play([call(go, text=ATTACK) + call(ATTACK), cut(say(ATTACK)), end_with(ATTACK)])
    agent = chat.agent(tools=[go], task=nasty_machine(tmp_path))
    with ThreadPoolExecutor() as thread:
        show(page, thread.submit(agent.run_sync, ATTACK, run_id=ATTACK[:-1]).result(), tmp_path)
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert ATTACK[:-1] + r"\u202e" in page.inner_text(".preview")
    assert NASTY in page.text_content("#task-s0")


@pytest.fixture(scope="module")
def mermaid(tmp_path_factory):
    folder, programs = tmp_path_factory.mktemp("mermaid"), install("nodejs 22.*", CACHE / "nodejs")
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(
        ["npm", "pack", "--silent", "mermaid@11"], cwd=folder, env=environment, check=True
    )
    with tarfile.open(next(folder.iterdir())) as package:
        return package.extractfile("package/dist/mermaid.min.js").read().decode()


def test_mermaid_reads_every_diagram(page, mermaid, tmp_path):
    def draw(source):
        script = "async s => { document.body.innerHTML = (await mermaid.render('m', s)).svg }"
        page.evaluate(script, source)
        return page.locator(".node").all_text_contents()

    page.add_script_tag(content=mermaid)
    for source in [*(diagram(machine) for machine in MACHINES.values()), diagram(run=lost_run())]:
        assert len(draw(source)) == source.count(":::") + 1
    assert draw(diagram(nasty_machine(tmp_path)))[1].startswith(NASTY)
    with pytest.raises(Exception, match="Parse error"):
        page.evaluate("mermaid.parse('flowchart TB\\n a -->')")
