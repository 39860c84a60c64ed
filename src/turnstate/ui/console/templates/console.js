// Keeps a page up to date. Other scripts hear of new content through the event `replaced`.
const live = byId("live");
const BUSY_MILLISECONDS = 120;
const IDLE_MILLISECONDS = 1500;
// Polls go one after the other, so one that hangs would hold up all the rest.
const POLL_LIMIT_MILLISECONDS = 15000;
let timer;
let lastRefresh = Promise.resolve();

const isAtBottom = () => innerHeight + scrollY > document.body.scrollHeight - 80;
const scrollToBottom = () => scrollTo(0, document.body.scrollHeight);
// A deadline passes with no change in the store, and so with no new version.
const hasDeadlinePassed = () => all("[data-deadline]", live).some((x) => x.dataset.deadline * 1000 <= Date.now());
const keyOf = (element) => element.id || `${element.parentElement.closest("[id]").id} ${element.firstElementChild?.textContent}`;

const waitingCard = () => live.querySelector(".matter");

// The end of a chat, unless that would leave a waiting call's quote or first choice above the screen.
function scrollToWhatWaits() {
  scrollToBottom();
  const card = waitingCard();
  for (const part of [card, card?.querySelector(".choice button"), card?.querySelector("[data-fact=quote]")]) {
    part?.scrollIntoView({ block: "nearest" });
  }
}

// Returns a function that gives the focus and the caret back to the same control in new content.
function rememberFocus() {
  const old = document.activeElement;
  if (!live.contains(old)) return () => {};
  const place = [...(old.form?.elements ?? [])].indexOf(old);
  const { selectionStart, selectionEnd } = old;
  return () => {
    const control = old.form ? byId(old.form.id)?.elements[place] : live.querySelector(`[data-fills=${old.dataset.fills}]`);
    control?.focus({ preventScroll: true });
    if (Number.isInteger(selectionStart)) control?.setSelectionRange(selectionStart, selectionEnd);
  };
}

// What the reader has opened, typed or scrolled to outlasts the new content.
function replaceContent(html) {
  const toggled = new Map(all("details[data-toggled]", live).map((x) => [keyOf(x), x.open]));
  const blanks = all("input[data-fills]", live).filter((x) => x.value);
  const restoreFocus = rememberFocus();
  const scrolls = all(".drawing", live).map((x) => x.scrollLeft);
  const step = current < all("#timeline li").length - 1 ? current : Infinity;
  live.innerHTML = html;
  for (const details of all("details", live).filter((x) => toggled.has(keyOf(x)))) {
    details.open = toggled.get(keyOf(details));
    details.dataset.toggled = "";
  }
  for (const old of blanks) {
    const field = live.querySelector(`[data-fills=${old.dataset.fills}]`);
    if (!field) continue;
    field.value = old.value;
    field.dispatchEvent(new Event("input", { bubbles: true }));
  }
  live.dispatchEvent(new Event("replaced"));
  restoreFocus();
  prepare();
  showStep(step);
  all(".drawing", live).forEach((x, place) => (x.scrollLeft = scrolls[place] ?? 0));
}

// The server has escaped each part.
function showDraft(draft) {
  if (!byId("draft")) return;
  byId("draft").hidden = !draft;
  for (const part of all("#draft [data-part]")) part.innerHTML = draft?.[part.dataset.part] ?? "";
}

async function fetchNews(knownVersion) {
  clearTimeout(timer);
  let pause = IDLE_MILLISECONDS;
  try {
    const signal = AbortSignal.timeout(POLL_LIMIT_MILLISECONDS);
    const response = await fetch(location.href, { headers: { "x-version": knownVersion }, signal });
    if (response.status === 404 || response.redirected) return location.reload();
    const news = await response.json();
    const follows = byId("chat") && isAtBottom();
    const wasWaiting = Boolean(waitingCard());
    if (news.html !== null) replaceContent(news.html);
    live.dataset.version = news.version;
    showDraft(news.draft);
    if (follows && (news.html !== null || news.draft)) (wasWaiting ? scrollToBottom : scrollToWhatWaits)();
    if (news.isBusy && !document.hidden) pause = BUSY_MILLISECONDS;
    byId("offline").hidden = true;
  } catch {
    byId("offline").hidden = false;
  }
  timer = setTimeout(refresh, pause);
}

// One at a time, so that an old answer never replaces a newer one.
function refresh({ wantsAll } = {}) {
  lastRefresh = lastRefresh.then(() => fetchNews(wantsAll || hasDeadlinePassed() ? "" : live.dataset.version));
  return lastRefresh;
}

async function refusalOf(address, fields) {
  try {
    const response = await fetch(address, { method: "POST", body: fields });
    return response.ok ? "" : (await response.text()) || `The console answered ${response.status}.`;
  } catch {
    return "The console does not answer. Try again.";
  }
}

// Returns at once why the console refused, or else "" when the page shows what came of it.
async function post(address, fields) {
  setTimeout(refresh, BUSY_MILLISECONDS);
  const refusal = await refusalOf(address, fields);
  const shown = refresh({ wantsAll: true });
  if (!refusal) await shown;
  return refusal;
}

document.addEventListener("click", ({ target }) => {
  const details = target.closest("summary")?.parentElement;
  if (details) details.dataset.toggled = "";
});

if (byId("chat")) scrollToWhatWaits();
if (live) refresh();
