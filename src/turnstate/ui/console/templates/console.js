const live = byId("live");
const BUSY_MILLISECONDS = 120;
const IDLE_MILLISECONDS = 1500;
const CALM_MILLISECONDS = 700;
let calmAt = 0;
let timer;
let isAsking = false;
let isDue = false;

const isAtBottom = () => innerHeight + scrollY > document.body.scrollHeight - 80;
const keyOf = (element) => element.id || `${element.parentElement.closest("[id]").id} ${element.firstElementChild?.textContent}`;

const choicesOnPage = () => all("form.act", live).map((form) => form.id).join();

// Otherwise the second half of a double click would decide on the call that has moved under it.
function holdChoicesUntilCalm() {
  const wait = calmAt - performance.now();
  for (const button of wait > 0 ? all("form.act button", live) : []) {
    button.disabled = true;
    setTimeout(() => (button.disabled = false), wait);
  }
}

// What the reader has opened, typed or scrolled to outlasts the new content.
function replaceContent(html) {
  const toggled = new Map(all("details[data-toggled]", live).map((x) => [keyOf(x), x.open]));
  const typed = all("textarea, input[data-fills]", live).filter((x) => x.value !== x.defaultValue || x === document.activeElement);
  const focused = document.activeElement;
  const scrolls = all(".drawing", live).map((x) => x.scrollLeft);
  const step = current < all("#timeline li").length - 1 ? current : Infinity;
  const choices = choicesOnPage();
  live.innerHTML = html;
  if (choicesOnPage() !== choices) calmAt = performance.now() + CALM_MILLISECONDS;
  holdChoicesUntilCalm();
  for (const details of all("details", live).filter((x) => toggled.has(keyOf(x)))) {
    details.open = toggled.get(keyOf(details));
    details.dataset.toggled = "";
  }
  for (const old of typed) {
    const field = old.form ? byId(old.form.id)?.elements.value : live.querySelector(`[data-fills=${old.dataset.fills}]`);
    if (!field) continue;
    field.value = old.value;
    field.dispatchEvent(new Event("input", { bubbles: true }));
    if (old === focused) field.focus({ preventScroll: true });
  }
  prepare();
  showStep(step);
  all(".drawing", live).forEach((x, place) => (x.scrollLeft = scrolls[place] ?? 0));
}

function showDraft(draft) {
  if (!byId("draft")) return;
  byId("draft").hidden = !draft;
  for (const part of all("#draft [data-part]")) part.textContent = draft?.[part.dataset.part] ?? "";
}

async function refresh() {
  clearTimeout(timer);
  if (isAsking) return void (isDue = true);
  [isAsking, isDue] = [true, false];
  let pause = IDLE_MILLISECONDS;
  try {
    const response = await fetch(location.href, { headers: { "x-version": live.dataset.version } });
    if (response.status === 404 || response.redirected) return location.reload();
    const news = await response.json();
    const follows = byId("chat") && isAtBottom();
    if (news.html !== null) replaceContent(news.html);
    live.dataset.version = news.version;
    showDraft(news.draft);
    if (follows && (news.html !== null || news.draft)) scrollTo(0, document.body.scrollHeight);
    if (news.isBusy && !document.hidden) pause = BUSY_MILLISECONDS;
    byId("offline").hidden = true;
  } catch {
    byId("offline").hidden = false;
  }
  isAsking = false;
  timer = setTimeout(refresh, isDue ? 0 : pause);
}

async function submit(form) {
  const [button, problem] = [form.querySelector("button"), form.querySelector(".problem")];
  if (button.disabled) return;
  const edited = form.dataset.choice === "approve" && form.parentElement.querySelector("[data-choice=edit] textarea");
  if (edited && edited.value !== edited.defaultValue) {
    [problem.textContent, problem.hidden] = ["You have changed the arguments below. Use Edit and approve, or undo the change.", false];
    return;
  }
  const fields = new URLSearchParams(new FormData(form));
  if (form.id === "composer") {
    // The same text keeps its id until it is accepted, so sending it again starts nothing twice.
    if (form.dataset.text !== fields.get("text")) form.dataset.run = `run-${crypto.randomUUID().slice(0, 13)}`;
    form.dataset.text = fields.get("text");
    fields.set("run", form.dataset.run);
  }
  button.disabled = true;
  const sent = fetch(form.action, { method: "POST", body: fields });
  setTimeout(refresh, BUSY_MILLISECONDS);
  const refusal = await sent.then(
    (response) => (response.ok ? "" : response.text()),
    () => "The console does not answer. Try again.",
  );
  [problem.textContent, problem.hidden, button.disabled] = [refusal, !refusal, false];
  // Someone else may have decided meanwhile, and the form is gone by now.
  if (refusal && !form.isConnected) alert(refusal);
  if (!refusal && form.id === "composer") {
    if (form.elements.text.value.replaceAll("\r\n", "\n") === form.dataset.text.replaceAll("\r\n", "\n")) form.elements.text.value = "";
    delete form.dataset.text;
    scrollTo(0, document.body.scrollHeight);
  }
  if (!refusal) refresh();
}

document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  submit(event.target);
});
document.addEventListener("click", ({ target }) => {
  const details = target.closest("summary")?.parentElement;
  if (details) details.dataset.toggled = "";
});
byId("composer")?.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.currentTarget.requestSubmit();
});

if (byId("chat")) scrollTo(0, document.body.scrollHeight);
if (live) refresh();
