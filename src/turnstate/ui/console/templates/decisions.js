
// The choices about a call or a run. No slip of a key or a finger may take one that was not meant.
const STILL_MILLISECONDS = 700;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\u200f\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
const JSON_STRING = /"(?:[^"\\\n]|\\.)*"/g;
const ISOLATES = /[\u2068\u2069]/g;
// By a form's id, since the forms are replaced, and are away while their run is at work.
const typed = new Map();
const refusals = new Map();
const stillTimers = new Map();
const decider = byId("decider");
let choicesUnderWay = 0;
let layout;

const choiceForms = () => all("form.act");
const boxOf = (form) => form.querySelector("textarea");
const buttonOf = (form) => form.querySelector("button");
const unmarked = (text) => text.replace(ISOLATES, "");
const isAbout = (form, other) => form.elements.call.value === other.elements.call.value;
// To cancel stays possible while an agent is slow to take another choice.
const mustWait = (form) => choicesUnderWay > 0 && form.dataset.choice !== "cancel";

function holdsText(form) {
  const box = boxOf(form);
  return Boolean(box) && unmarked(box.value).trim() !== box.defaultValue;
}

// A box can hold no <bdi>, so invisible marks isolate its strings. They are never sent.
function isolateStrings(box, isDeletingForward = false) {
  const isolate = (string) => (RIGHT_TO_LEFT.test(string) ? `\u2068${string}\u2069` : string);
  const marked = unmarked(box.value).replace(JSON_STRING, isolate);
  if (marked === box.value) return;
  const before = unmarked(box.value.slice(0, box.selectionStart)).length;
  let caret = 0;
  for (let passed = 0; passed < before; caret++) passed += unmarked(marked[caret]).length;
  // Otherwise the Delete key would take the same mark again and again.
  while (isDeletingForward && caret < marked.length && !unmarked(marked[caret])) caret++;
  box.value = marked;
  box.setSelectionRange(caret, caret);
}

// Otherwise the second half of a double click would hit whatever has come under the pointer.
function ignorePointerAWhile(element) {
  element.classList.add("moving");
  clearTimeout(stillTimers.get(element));
  stillTimers.set(element, setTimeout(() => element.classList.remove("moving"), STILL_MILLISECONDS));
}

function showChoices() {
  for (const form of choiceForms()) {
    const problem = form.querySelector(".problem");
    problem.textContent = refusals.get(form.id) ?? "";
    problem.hidden = !refusals.has(form.id);
    // Tab would skip a button that is `disabled`, and land on the next choice's.
    buttonOf(form).setAttribute("aria-disabled", mustWait(form));
    if (boxOf(form)) form.querySelector("[type=reset]").hidden = !holdsText(form);
  }
}

function holdChoicesThatMoved() {
  const now = choiceForms().map((form) => `${form.id} ${form.offsetTop}`).join();
  if (now !== layout) ignorePointerAWhile(live);
  layout = now;
}

function restoreChoices() {
  for (const form of choiceForms().filter(boxOf)) {
    boxOf(form).value = typed.get(form.id) ?? boxOf(form).defaultValue;
    isolateStrings(boxOf(form));
  }
  showChoices();
  holdChoicesThatMoved();
}

// Returns the form whose box holds text that this choice would pass over. Someone who has filled in
// this choice's box too may well have a second call's box ready.
function passedOverBy(form) {
  const isInTheWay = (other) => isAbout(form, other) || !holdsText(form);
  return choiceForms().find((other) => other !== form && holdsText(other) && isInTheWay(other));
}

function objectionTo(form) {
  const other = passedOverBy(form);
  if (other) {
    const where = isAbout(form, other) ? "" : " of another call";
    const remedy = boxOf(other).defaultValue ? "undo your changes there" : "clear that box";
    return `Nothing was done. You have typed in the box for “${buttonOf(other).textContent}”${where}. Use its button, or ${remedy}.`;
  }
  if (form.dataset.choice === "edit" && !holdsText(form)) {
    boxOf(form).focus();
    return "Nothing was done. Change the arguments first, or use “Approve”.";
  }
  return "";
}

// Returns copies of what the page shows of the call, with the arguments that it would run with.
function subjectOf(form) {
  const copies = (selector) => all(`:scope > :is(${selector})`, form.parentElement).map((x) => x.cloneNode(true));
  if (form.dataset.choice !== "edit") return copies("h3, dl, pre, .long");
  return [...copies("h3"), Object.assign(document.createElement("pre"), { textContent: boxOf(form).value })];
}

function isConfirmed(form) {
  const dialog = byId("confirmation");
  const label = buttonOf(form).textContent;
  byId("question").textContent = `${label}: are you sure?`;
  dialog.querySelector(".subject").replaceChildren(...subjectOf(form));
  dialog.querySelector(".warning").textContent = form.dataset.warning;
  dialog.querySelector("[value=yes]").textContent = `Yes, ${label[0].toLowerCase()}${label.slice(1)}`;
  dialog.returnValue = "";
  ignorePointerAWhile(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

// Returns why the choice was not taken, or "" if it was or the person went back.
async function take(form) {
  const fields = new URLSearchParams(new FormData(form));
  if (boxOf(form)) fields.set("value", unmarked(boxOf(form).value));
  fields.set("by", decider.value.trim());
  if (form.dataset.warning && !(await isConfirmed(form))) return "";
  choicesUnderWay++;
  showChoices();
  const refusal = await post(form.action, fields);
  choicesUnderWay--;
  if (!refusal) typed.delete(form.id);
  return refusal;
}

async function choose(form) {
  if (mustWait(form)) return;
  refusals.clear();
  const refusal = objectionTo(form) || (await take(form));
  if (refusal) refusals.set(form.id, refusal);
  restoreChoices();
  if (!refusal) return;
  byId(form.id)?.querySelector(".problem").scrollIntoView({ block: "nearest" });
  await lastRefresh;
  // Someone else may have decided meanwhile, and the form is gone with its refusal.
  if (refusals.has(form.id) && !byId(form.id)) alert(refusal);
}

if (decider) {
  decider.addEventListener("input", () => localStorage.setItem("decider", decider.value));
  decider.value = localStorage.getItem("decider") ?? "";
}

if (live) {
  live.addEventListener("submit", (event) => {
    event.preventDefault();
    choose(event.target);
  });
  live.addEventListener("input", ({ target, inputType, isComposing }) => {
    if (!target.form) return;
    if (!isComposing) isolateStrings(target, inputType?.endsWith("Forward"));
    typed.set(target.form.id, target.value);
    showChoices();
  });
  live.addEventListener("reset", (event) => {
    event.preventDefault();
    boxOf(event.target).focus();
    typed.delete(event.target.id);
    refusals.clear();
    restoreChoices();
  });
  live.addEventListener("replaced", restoreChoices);
  live.addEventListener("toggle", holdChoicesThatMoved, { capture: true });
  byId("confirmation")?.addEventListener("close", () => ignorePointerAWhile(live));
  restoreChoices();
}
