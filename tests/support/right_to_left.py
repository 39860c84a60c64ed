"""Arguments in Hebrew, and the order in which a browser really lays text out."""

ALICE, BOB = "אליס", "בוב"
SHARES = {"route": [ALICE, BOB], "amounts": {ALICE: 100, BOB: 900}}

_AS_LAID_OUT = """element => {
  const placed = [];
  const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    for (let at = 0; at < texts.currentNode.length; at++) {
      const range = new Range();
      range.setStart(texts.currentNode, at);
      range.setEnd(texts.currentNode, at + 1);
      const { x, y, width } = range.getBoundingClientRect();
      if (width) placed.push({ x, y, character: texts.currentNode.data[at] });
    }
  }
  placed.sort((a, b) => (Math.abs(a.y - b.y) > 8 ? a.y - b.y : a.x - b.x));
  return placed.map((each) => each.character).join("");
}"""
_OFFSETS_ALONG_A_BOX = """box => {
  box.scrollIntoView({ block: "center" });
  const { left, right, top } = box.getBoundingClientRect();
  const offsets = [];
  for (let x = left + 4; x < right - 20; x += 2) {
    offsets.push(document.caretPositionFromPoint(x, top + 14).offset);
  }
  return offsets;
}"""


def as_laid_out(locator):
    """The characters of an element from left to right, line by line."""
    return locator.evaluate(_AS_LAID_OUT)


def as_it_should_look(text):
    """Each name reads from the right, and all else stays where it is."""
    return text.replace(ALICE, ALICE[::-1]).replace(BOB, BOB[::-1])


def words_along(box, words):
    """These words of a textarea's first line, from left to right."""
    text, seen = box.input_value(), []
    for offset in box.evaluate(_OFFSETS_ALONG_A_BOX):
        starts = [(offset - 1, word) for word in words if text.startswith(word, offset - 1)]
        seen += [start for start in starts if start not in seen]
    return [word for _, word in seen]
