const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const SMALLEST_SCALE = 12 / 13; // A diagram's smallest words are 13 pixels high.
let current = 0;

function showStep(index) {
  const timeline = byId("timeline");
  const steps = [...(timeline?.children ?? [])];
  if (!steps.length) return;
  current = Math.max(0, Math.min(index, steps.length - 1));
  const step = steps[current];
  for (const other of steps) other.setAttribute("aria-current", other === step);
  for (const element of all(".lit")) element.classList.remove("lit");
  for (const id of step.dataset.lights.split(" ")) byId(id)?.classList.add("lit");
  // Only the list scrolls, so that the diagram stays in view.
  timeline.scrollTop = step.offsetTop - timeline.clientHeight / 2;
}

// A phone shows no scroll bar, so the caption has to say that there is more.
const widths = new ResizeObserver((entries) => {
  for (const { target } of entries) target.classList.toggle("is-wider", target.scrollWidth > target.clientWidth);
});

// A diagram that would shrink until its words cannot be read scrolls instead.
function prepare() {
  widths.disconnect();
  for (const svg of all("main .drawing svg")) {
    svg.style.minWidth = `${svg.viewBox.baseVal.width * (4 / 3) * SMALLEST_SCALE}px`;
    widths.observe(svg.parentElement);
  }
  showStep(Infinity);
}

function reveal(id) {
  const target = byId(id);
  for (let part = target; part; part = part.parentElement) {
    if (part.tagName === "DETAILS") part.open = true;
  }
  target?.querySelector(":scope.attempt > details")?.setAttribute("open", "");
  target?.scrollIntoView({ block: "center" });
}

function enlarge(figure) {
  const copy = figure.querySelector("svg").cloneNode(true);
  for (const element of all("[id]", copy)) element.removeAttribute("id");
  copy.style.minWidth = `${copy.viewBox.baseVal.width * 1.6}px`;
  byId("enlarged").querySelector(".drawing").replaceChildren(copy);
  byId("enlarged").showModal();
}

async function copy(button) {
  const code = button.previousElementSibling;
  const blank = all("mark", code).find((mark) => !mark.classList.contains("filled"));
  if (blank) return document.querySelector(`[data-fills=${blank.dataset.blank}]`).focus();
  getSelection().selectAllChildren(code);
  button.textContent = await navigator.clipboard?.writeText(code.textContent).then(
    () => "Copied",
    () => "Selected",
  ) ?? "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

// A browser may deny a file its storage, and a report works without.
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function switchTheme() {
  const style = document.documentElement.style;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || preferred) === "dark" ? "light" : "dark";
  withStorage((storage) => storage.setItem("theme", style.colorScheme));
}

document.addEventListener("click", ({ target }) => {
  const step = target.closest("#timeline li");
  if (step) showStep([...step.parentElement.children].indexOf(step));
  const link = target.closest('a[href^="#"]');
  if (link) reveal(link.hash.slice(1));
  if (target.matches(".enlarge")) enlarge(target.closest("figure"));
  if (target.matches(".copy")) copy(target);
  if (target.id === "back") showStep(current - 1);
  if (target.id === "next") showStep(current + 1);
  if (target.id === "theme") switchTheme();
});

document.addEventListener("input", ({ target }) => {
  if (!target.dataset.fills) return;
  const value = target.value.trim();
  const quoted = /^[\w./:-]+$/.test(value) ? value : `'${value.replaceAll("'", `'"'"'`)}'`;
  for (const mark of all(`[data-blank=${target.dataset.fills}]`)) {
    mark.textContent = value ? quoted : "FILE.py:NAME";
    mark.classList.toggle("filled", Boolean(value));
  }
});

document.addEventListener("keydown", (event) => {
  const moves = { ArrowLeft: current - 1, ArrowRight: current + 1 };
  if (event.target.id === "timeline") {
    Object.assign(moves, { ArrowUp: current - 1, ArrowDown: current + 1, Home: 0, End: Infinity });
  }
  const isTaken = event.target.closest("input, textarea, select, .drawing, dialog");
  if (!(event.key in moves) || isTaken || event.altKey || event.ctrlKey || event.metaKey) return;
  if (!byId("timeline")) return;
  event.preventDefault();
  showStep(moves[event.key]);
});

document.documentElement.style.colorScheme = withStorage((storage) => storage.getItem("theme")) ?? "";
prepare();
if (location.hash) reveal(location.hash.slice(1));
