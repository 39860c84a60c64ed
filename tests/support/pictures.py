"""Read back what a drawn machine says."""

from xml.etree import ElementTree

README_WIDTH = 830
"""In pixels, as GitHub shows it."""
_SMALLEST_TEXT = """svg => Math.min(...[...svg.querySelectorAll("text, p")].map(x => (
    parseFloat(getComputedStyle(x).fontSize) * svg.getScreenCTM().a
)))"""
_MISPLACED_TEXT = """svg => {
    const frame = x => x.getBoundingClientRect();
    const holds = (a, b) => a.left <= b.left && b.right <= a.right
        && a.top <= b.top && b.bottom <= a.bottom;
    // The frames of two lines of one label overlap a little.
    const meet = (a, b) => a.left + 3 < b.right && b.left + 3 < a.right
        && a.top + 6 < b.bottom && b.top + 6 < a.bottom;
    const texts = [...svg.querySelectorAll("text")].filter(x => x.textContent.trim());
    return texts.filter(text => {
        const border = text.closest(".node")?.querySelector("path");
        return !holds(frame(border ?? svg), frame(text))
            || texts.some(other => other !== text && meet(frame(text), frame(other)));
    }).map(text => text.textContent);
}"""


def smallest_text(svg):
    """In a browser, the size in pixels of a picture's smallest words."""
    return svg.evaluate(_SMALLEST_TEXT)


def misplaced_text(svg):
    """In a browser, the lines that stick out of their box or the picture, or that cover another."""
    return svg.evaluate(_MISPLACED_TEXT)


def words(svg):
    """For each box and arrow, its lines. Unlike positions, they do not depend on fonts."""
    groups = ElementTree.fromstring(svg).iterfind(".//{*}g/{*}g")
    return {x.get("id"): [text.text.strip() for text in x.iterfind("{*}text")] for x in groups}


def all_text(svg):
    return " ".join(x.text.strip() for x in ElementTree.fromstring(svg).iterfind(".//{*}text"))


def boxes(svg):
    """By its title, each box's other lines."""
    found = words(svg).items()
    return {lines[0]: lines[1:] for name, lines in found if lines and "_" not in name}


def arrows(svg):
    """By the titles of its two boxes, each arrow's label."""
    found = words(svg)
    ends = {name: name.split("_") for name in found if "_" in name and "start" not in name}
    return {(found[a][0], found[b][0]): " ".join(found[name]) for name, (a, b) in ends.items()}


def centres(svg):
    """By its title, where the middle of each state's box is."""
    found = {}
    for box in ElementTree.fromstring(svg).iterfind(".//{*}g/{*}g"):
        if "node" in box.get("class") and (frame := box.find("{*}path")) is not None:
            points = frame.get("d").replace("M", " ").replace("C", " ").split()
            xs, ys = zip(*(map(float, point.split(",")) for point in points), strict=True)
            found[box.find("{*}text").text] = (min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2
    return found
