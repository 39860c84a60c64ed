"""The report and the Mermaid output, in a real Chromium."""

import json
import os
import re
import shlex
import subprocess
import tarfile

import pytest
from playwright.sync_api import expect

from devtools import browser
from devtools.diagrams import FOLDER, PICTURES, lost_run
from devtools.programs import CACHE, install
from tests.support import helpdesk
from tests.support.command_line import COMMAND
from tests.support.console_page import IN_A_BROWSER, in_thread
from tests.support.nasty import NASTY, nasty_machine
from tests.support.pictures import README_WIDTH, misplaced_text, smallest_text
from tests.support.right_to_left import ALICE, BOB, SHARES, as_it_should_look, as_laid_out
from turnstate import Limits, diagram, report, tool
from turnstate.testing import call, cut, end_with, say

pytestmark = IN_A_BROWSER
ATTACK = "</pre></title><script>document.title='hit'</script><img src=x>{{ 7*7 }}\u202e"
WITHOUT_WRAPPING = "onload = () => document.body.style = 'max-width: none; width: 400rem'"


@pytest.fixture
def page():
    with browser.chromium_page() as page:
        page.problems = []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("console", lambda message: page.problems.append(message.text))
        page.on(
            "request", lambda r: r.url.startswith(("file:", "data:")) or page.problems.append(r.url)
        )
        yield page
        assert not page.problems


def show(page, outcome, folder):
    (path := folder / "run.html").write_text(report(outcome), encoding="utf-8")
    page.goto(path.as_uri())


def lit(page):
    return [text.split()[0] for text in page.locator("svg .node.lit").all_text_contents()]


def test_stepping_through_a_lost_run(page, tmp_path):
    show(page, lost_run(), tmp_path)
    assert "Whether the model finished in attempts 3, 4" in page.inner_text(".summary")
    assert page.locator("#troubles .badge").all_text_contents() == ["forbidden", "lost", "lost"]
    marked = page.locator("#timeline .bad b").all_text_contents()
    assert marked == ["forbidden", "backing_off", "unknown_disconnect"]
    assert "Unconfirmed" in page.inner_text("#attempt-3")
    assert "req_3" in page.inner_text("#attempt-3")
    assert lit(page) == ["unknown_disconnect", "refunded"]
    page.keyboard.press("End")
    page.wait_for_function("() => scrollY > 500")
    page.focus("#timeline")
    page.keyboard.press("Home")
    assert lit(page) == ["generating", "unverified"]
    page.keyboard.press("ArrowRight")
    assert lit(page) == ["pending_tool", "unverified"]
    page.click("#back")
    assert lit(page)[0] == "generating"
    page.click("#timeline li:has-text('stream_lost') a >> nth=0")
    assert lit(page)[0] == "backing_off"
    expect(page.locator("#attempt-3")).to_be_in_viewport()


def test_an_order_that_an_earlier_run_moved_is_lit_where_it_stands(page, chat, tmp_path):
    chat.play([call(helpdesk.find_order, order_id="A-1"), say("Found."), say("Welcome.")])
    agent = chat.agent(tools=helpdesk.TOOLS, task=helpdesk.TASK)
    first = in_thread(agent.run_sync, "Look.")
    show(page, in_thread(agent.run_sync, "Thanks.", after=first), tmp_path)
    assert lit(page) == ["completed", "open"]


@pytest.mark.parametrize("width", [1280, 390])
def test_a_long_run_is_short_and_its_one_failure_comes_first(page, chat, tmp_path, width):
    looks = [call(helpdesk.find_order, order_id="none" if n == 37 else str(n)) for n in range(60)]
    chat.play([*looks, call(helpdesk.photo), say("Done.")])
    agent = chat.agent(tools=helpdesk.TOOLS, limits=Limits(turns=99))
    page.set_viewport_size({"width": width, "height": 880})
    show(page, in_thread(agent.run_sync, "Look."), tmp_path)
    assert page.evaluate("document.documentElement.scrollHeight") < 2500
    assert page.evaluate("document.documentElement.scrollWidth") == width
    expect(page.locator("#troubles li", has_text="no such order")).to_be_in_viewport()
    page.click("#timeline li:has-text('photo: running') a")
    assert page.locator("img").evaluate("image => image.naturalWidth") == 1
    expect(page.locator("img")).to_be_visible()
    page.click("#timeline li:has-text('find_order: running') a >> nth=0")
    assert "door.\n  Nobody" in page.inner_text(".call[open] >> nth=0")


@pytest.mark.parametrize("width", [1280, 390])
def test_the_reports_diagrams_can_be_read(page, tmp_path, width):
    page.set_viewport_size({"width": width, "height": 880})
    show(page, lost_run(), tmp_path)
    page.click("#whole summary")
    for picture in page.locator("main .drawing svg").all():
        assert smallest_text(picture) >= 11.9
        assert misplaced_text(picture) == []
        assert "taken, at step" in picture.text_content()
    assert "Waiting before a new" in page.text_content(".replay svg")
    page.click("#whole .enlarge")
    assert smallest_text(page.locator("dialog svg")) >= 15


def test_the_pictures_in_the_docs_can_be_read_at_the_readmes_width(page):
    files = sorted(FOLDER.glob("*.svg"))
    assert len(files) > len(PICTURES)
    style = f"<style>svg {{ max-width: {README_WIDTH}px; height: auto }}</style>"
    for file in files:
        page.set_content(style + file.read_text(encoding="utf-8"))
        assert smallest_text(page.locator("svg")) >= 11.5, file.name
        assert misplaced_text(page.locator("svg")) == [], file.name


def test_the_commands_of_a_run_from_python_are_completed_and_copied(page, ollama, tmp_path):
    ollama.play(helpdesk.Obedient())
    agent = helpdesk.make(ollama.base_url, store=tmp_path / "runs.db")
    show(page, in_thread(agent.run_sync, "refund 5", run_id="r"), tmp_path)
    page.click("[data-choice=deny] .shell .copy")
    page.keyboard.type(helpdesk.agent_file(tmp_path, ollama.base_url))
    page.click("[data-choice=deny] .shell .copy")
    copied = shlex.split(page.evaluate("getSelection().toString()"))
    assert subprocess.check_output([COMMAND, *copied[1:]]).startswith(b"Denied")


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
    show(page, in_thread(agent.run_sync, ATTACK, run_id=ATTACK[:-1]), tmp_path)
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert ATTACK[:-1] + r"\u202e" in page.inner_text(".preview")
    assert NASTY in page.text_content("#task-s0")


def test_right_to_left_strings_keep_their_places(page, ollama, tmp_path, monkeypatch):
    def misplaced(outcome):
        show(page, outcome, tmp_path)
        page.evaluate("all('details').forEach(x => x.open = true)")
        shown = page.locator("pre:visible, code, header p", has_text=ALICE).all()
        assert len(shown) >= 6
        texts = [(as_laid_out(x), x.text_content().replace("\n", "")) for x in shown]
        return [text for seen, text in texts if seen != as_it_should_look(text)]

    monkeypatch.setenv("HELPDESK_LEDGER", str(tmp_path / "ledger"))
    page.add_init_script(WITHOUT_WRAPPING)
    ollama.play(helpdesk.Obedient())
    agent = helpdesk.make(ollama.base_url, store=tmp_path / "runs.db")
    prompt = f"split {json.dumps(SHARES)}"
    waiting = in_thread(agent.run_sync, prompt, run_id=BOB, labels={ALICE: BOB})
    assert misplaced(waiting) == []
    copied = shlex.split(page.text_content("[data-choice=edit] .shell code"))
    assert json.loads(copied[copied.index("--edit") + 1].partition("=")[2]) == SHARES
    done = in_thread(agent.resume_sync, BOB, approve=[waiting.waiting[0].id])
    assert misplaced(done) == []
    assert misplaced(in_thread(agent.run_sync, prompt, after=done)) == []


@pytest.mark.parametrize(
    "string", ["\u200f", "\u0661", "\u2029\u05d0", "\u2069\u05d0", "\u05d0'\""]
)
def test_no_string_moves_the_numbers_after_it(page, chat, tmp_path, string):
    @tool(approval=True)
    def pay(shares: list[str | int]) -> str:
        return "paid"

    chat.play([call(pay, shares=[string, 100, 900, string])])
    agent = chat.agent(tools=[pay], store=tmp_path / "runs.db")
    page.add_init_script(WITHOUT_WRAPPING)
    show(page, in_thread(agent.run_sync, "Pay."), tmp_path)
    shown = page.locator("pre:visible, code", has_text="100, 900").all()
    assert [", 100, 900, " in as_laid_out(each) for each in shown] == [True] * 5


@pytest.fixture(scope="module")
def mermaid(tmp_path_factory):
    folder, programs = tmp_path_factory.mktemp("mermaid"), install("nodejs 22.*", CACHE / "nodejs")
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(
        ["npm", "pack", "--silent", "mermaid@11"], cwd=folder, env=environment, check=True
    )
    with tarfile.open(next(folder.iterdir())) as package:
        return package.extractfile("package/dist/mermaid.min.js").read().decode()


def test_mermaid_draws_every_diagram(page, mermaid, tmp_path):
    def draw(source):
        script = "async s => { document.body.innerHTML = (await mermaid.render('m', s)).svg }"
        page.evaluate(script, source)
        return page.locator(".node").all_text_contents()

    page.add_script_tag(content=mermaid)
    page.set_viewport_size({"width": README_WIDTH, "height": 880})
    for name, (machine, group) in PICTURES.items():
        source = diagram(machine, group=group)
        assert len(draw(source)) == source.count(":::") + source.count("start(("), name
        assert not re.search(r"#\d+", "".join(page.locator(".node").all_text_contents())), name
        assert smallest_text(page.locator("svg")) >= 11, name
    assert any("unknown_disconnect" in box for box in draw(diagram(run=lost_run())))
    # An arrow that points up has a head only there.
    draw(source := diagram("chat"))
    ends = "all => all.map(x => getComputedStyle(x)).map(x => [x.markerStart, x.markerEnd])"
    heads = page.locator(".flowchart-link").evaluate_all(ends)
    assert sum(a != "none" and b == "none" for a, b in heads) == source.count("%% From") == 5
    assert any(box.startswith(NASTY) for box in draw(diagram(nasty_machine(tmp_path))))
    with pytest.raises(Exception, match="Parse error"):
        page.evaluate("mermaid.parse('flowchart TB\\n a -->')")
