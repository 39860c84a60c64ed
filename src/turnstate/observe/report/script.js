const byId = (id) => document.getElementById(id);
const timeline = byId("timeline");
const steps = [...timeline.children];
let current = 0;

function show(index) {
  if (!steps.length) return;
  current = Math.max(0, Math.min(index, steps.length - 1));
  const step = steps[current];
  for (const other of steps) other.setAttribute("aria-selected", other === step);
  timeline.setAttribute("aria-activedescendant", step.id);
  for (const element of document.querySelectorAll(".lit")) element.classList.remove("lit");
  for (const id of step.dataset.lights.split(" ")) byId(id)?.classList.add("lit");
  // Only the list scrolls, so that the diagram stays in view.
  timeline.scrollTop = step.offsetTop - timeline.clientHeight / 2;
}

steps.forEach((step, index) => step.addEventListener("click", () => show(index)));
byId("back").addEventListener("click", () => show(current - 1));
byId("next").addEventListener("click", () => show(current + 1));

document.addEventListener("keydown", (event) => {
  const moves = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: steps.length };
  if (event.target === timeline) Object.assign(moves, { ArrowUp: current - 1, ArrowDown: current + 1 });
  if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  show(moves[event.key]);
});

byId("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || preferred) === "dark" ? "light" : "dark";
});

show(steps.length);
