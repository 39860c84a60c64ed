
// The message box. A message leaves it at once for the outbox, which sends one after the other.
const composer = byId("composer");
const outbox = byId("outbox");
let isSending = false;

const nextToSend = () => outbox.querySelector(".bubble:not(.refused)");
// A message answers only the question that the page showed when it was written.
const shownQuestion = () => live.querySelector("[data-question]")?.dataset.question ?? "";

const isHeldUp = () => "isHeldUp" in byId("chat").dataset;
// For this tab alone, so that a reload keeps what is half typed.
const draftKey = () => `draft ${composer.elements.conversation.value}`;

function showRefusal(message, refusal) {
  message.toggleAttribute("data-was-held-up", Boolean(refusal) && isHeldUp());
  message.classList.toggle("refused", Boolean(refusal));
  message.querySelector(".who").textContent = refusal ? "not sent" : "sending";
  message.querySelector(".problem").textContent = refusal;
  message.querySelector(".refusal").hidden = !refusal;
}

// A message can be in the chat before the console has answered.
function hideArrived() {
  for (const message of outbox.children) {
    const hasArrived = live.querySelector(`[data-run="${message.dataset.run}"]`);
    message.hidden = Boolean(hasArrived) && !message.matches(".refused");
  }
}

// The advice in a refusal is out of date once the wait is over.
function noteEndOfWait() {
  if (isHeldUp()) return;
  for (const message of all("[data-was-held-up]", outbox)) showRefusal(message, "It was not sent while a call was waiting. Nothing waits now.");
}

async function sendAll() {
  if (isSending) return;
  isSending = true;
  for (let message; (message = nextToSend()); ) {
    const conversation = composer.elements.conversation.value;
    const text = message.querySelector("pre").textContent;
    const { run, question } = message.dataset;
    const refusal = await post(composer.action, new URLSearchParams({ conversation, text, run, question }));
    if (!refusal) {
      message.remove();
      continue;
    }
    // Those behind it may make no sense without it.
    for (const later of all(".bubble:not(.refused)", outbox)) showRefusal(later, "The message before this one was not sent.");
    showRefusal(message, refusal);
    hideArrived();
    scrollToBottom();
  }
  isSending = false;
}

function queueMessage() {
  const box = composer.elements.text;
  if (!box.value.trim()) return;
  const message = byId("outgoing").content.firstElementChild.cloneNode(true);
  // It keeps this id, so sending it again starts nothing twice.
  message.dataset.run = `run-${crypto.randomUUID().slice(0, 13)}`;
  message.dataset.question = shownQuestion();
  message.querySelector("pre").textContent = box.value;
  box.value = "";
  sessionStorage.removeItem(draftKey());
  outbox.append(message);
  scrollToBottom();
  sendAll();
}

if (composer) {
  composer.elements.text.value = sessionStorage.getItem(draftKey()) ?? "";
  composer.addEventListener("input", ({ target }) => sessionStorage.setItem(draftKey(), target.value));
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    queueMessage();
  });
  composer.elements.text.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    queueMessage();
  });
  outbox.addEventListener("click", ({ target }) => {
    const message = target.closest(".bubble");
    ignorePointerAWhile(live); // The page gets shorter, and so its choices move.
    if (target.matches(".discard")) message.remove();
    if (!target.matches(".again")) return;
    message.dataset.question = shownQuestion();
    showRefusal(message, "");
    sendAll();
  });
  live.addEventListener("replaced", hideArrived);
  live.addEventListener("replaced", noteEndOfWait);
  addEventListener("beforeunload", (event) => {
    if (outbox.querySelector(".bubble:not(.refused, [hidden])")) event.preventDefault();
  });
}
