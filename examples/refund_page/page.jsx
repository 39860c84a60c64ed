// The refund service's chat page. Build it with `npm install && npm run build`.
import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  generateId,
  lastAssistantMessageIsCompleteWithApprovalResponses,
} from "ai";
import { useRef, useState } from "react";
import { createRoot } from "react-dom/client";
import { Composer, EMPTY_DRAFT, isEmpty } from "./composer.jsx";
import { Message } from "./message.jsx";
import "./page.css";

const API = "/chat/";
const USER = "ann";
const WAITS = {
  awaiting_approval: "A supervisor has to approve this refund. You will hear from us by mail.",
  unknown_effect: "We are checking whether the refund was paid. You will hear from us by mail.",
};

const transport = new DefaultChatTransport({
  api: API,
  // The server has the history. It needs only the newest message, and the question before it.
  prepareSendMessagesRequest: ({ id, messages, trigger, messageId }) => ({
    body: { id, trigger, messageId, messages: messages.slice(-2) },
  }),
});

async function load(id) {
  const response = await fetch(`${API}${encodeURIComponent(id)}/messages`);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// useChat's own stop() would only close the stream. This cancels the run, which ends the stream.
function stop(id) {
  return fetch(`${API}stop`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ id }),
  });
}

const isRefusal = (error) => error.statusCode >= 400 && error.statusCode < 500;

// Returns the words for what the chat waits for, if the error is about that.
function waitOf({ error, messages }) {
  if (!error || (isRefusal(error) && error.statusCode !== 409)) return null;
  // A refused message is still there until the history has been loaded again.
  const last = messages.findLast((message) => !isRefusal(error) || message.role === "assistant");
  return WAITS[last?.metadata?.state];
}

function joined(first, second) {
  return { text: `${first.text} ${second.text}`.trim(), files: [...first.files, ...second.files] };
}

function Chat({ id, stored }) {
  const [draft, setDraft] = useState(EMPTY_DRAFT);
  const [progress, setProgress] = useState({});
  const unaccepted = useRef(null);
  const chat = useChat({
    id,
    messages: stored,
    transport,
    resume: true,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
    onData: ({ data }) => setProgress((all) => ({ ...all, [data.toolCallId]: data })),
    onFinish: () => (unaccepted.current = null),
    onError: async (error) => {
      if (!isRefusal(error)) return;
      // The client changes its messages before it asks, and a refusal has changed nothing.
      const refused = unaccepted.current;
      if (refused) setDraft((now) => joined(refused, now));
      chat.setMessages(await load(id));
    },
  });
  const isBusy = chat.status === "submitted" || chat.status === "streaming";
  // A half-written objection must not be passed over by a click on Yes.
  const mayChoose = !isBusy && isEmpty(draft);
  const newest = chat.messages.findLast((message) => message.role === "user");

  function send() {
    unaccepted.current = draft;
    setDraft(EMPTY_DRAFT);
    chat.sendMessage({ ...draft, text: draft.text || undefined });
  }

  function edit() {
    const text = newest.parts.find((part) => part.type === "text")?.text ?? "";
    const files = newest.parts.filter((part) => part.type === "file");
    setDraft({ text, files, messageId: newest.id });
  }

  return (
    <>
      <header>
        <h1>Refunds</h1>
        <a href="/">New chat</a>
      </header>
      <main>
        <div role="log">
          {!newest && <p className="hint">You are Ann. Your orders are A-1042 and A-1043.</p>}
          {chat.messages.map((message) => (
            <Message
              key={message.id}
              message={message}
              progress={progress}
              decide={mayChoose ? chat.addToolApprovalResponse : null}
            />
          ))}
          {isBusy && <p className="hint">Working…</p>}
          {chat.error && <Problem chat={chat} />}
          {newest && !isBusy && !waitOf(chat) && (
            <p className="actions">
              <button disabled={!mayChoose} onClick={edit}>
                Edit my last message
              </button>
              {(!chat.error || isRefusal(chat.error)) && (
                <button onClick={() => chat.regenerate()}>Answer again</button>
              )}
            </p>
          )}
        </div>
      </main>
      <Composer
        draft={draft}
        setDraft={setDraft}
        send={isBusy ? null : send}
        stop={chat.status === "streaming" ? () => stop(id) : null}
      />
    </>
  );
}

function Problem({ chat }) {
  const { error } = chat;
  const wait = waitOf(chat);
  if (wait) {
    return (
      <p role="status">
        {wait} {isRefusal(error) && "Your message was not sent. Please send it after that."}
        <button onClick={() => chat.resumeStream()}>Check again</button>
      </p>
    );
  }
  if (isRefusal(error)) return <p role="alert">{error.message}</p>;
  return (
    <p role="alert">
      {error.message} <button onClick={() => chat.regenerate()}>Retry</button>
    </p>
  );
}

async function start() {
  // This stands in for a sign-in. The chat's id is in the address, so that a reload finds it.
  document.cookie = `user=${USER}; samesite=strict`;
  if (!location.hash) history.replaceState(null, "", `#${generateId()}`);
  addEventListener("hashchange", () => location.reload());
  const id = `${USER}:${location.hash.slice(1)}`;
  const root = createRoot(document.getElementById("root"));
  try {
    root.render(<Chat id={id} stored={await load(id)} />);
  } catch (error) {
    root.render(<p role="alert">The chat could not be loaded. {error.message}</p>);
  }
}

start();
