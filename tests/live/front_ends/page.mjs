// A chat page without a screen, on either protocol's own client. Each line of input is a command
// as JSON, and is answered with a line that says what the page then shows.
import { createInterface } from "node:readline";

const [protocol, url] = process.argv.slice(2);
const { HttpAgent } = protocol === "ag_ui" ? await import("@ag-ui/client") : {};
const ai = protocol === "vercel" ? await import("ai") : {};
const PLACE = "Oslo";
console.warn = (...words) => {
  throw new Error(`The client warned: ${words.join(" ")}`);
};

const progressLine = ({ message, share }) => `progress: ${message} ${share}`;
const dataUrl = (type, data) => `data:${type};base64,${data}`;

class AgUiPage {
  constructor(id, headers, changed) {
    this.agent = new HttpAgent({ url, threadId: id, headers, initialState: { tasks: "mine" } });
    this.agent.subscribe({
      onMessagesChanged: () => changed(),
      onCustomEvent: ({ event }) => changed(progressLine(event.value)),
      onRunFinishedEvent: ({ event, outcome, pendingToolCallIds = [] }) => {
        this.offered = event.result?.interrupts ?? [];
        this.pending = pendingToolCallIds;
        this.ending = outcome === "success" && !this.pending.length ? "normal" : "asks";
      },
      onRunErrorEvent: ({ event }) => {
        this.ending = `error: ${event.message}`;
        this.agent.pendingInterrupts = [];
      },
    });
  }

  async run(parameters) {
    this.pending = this.offered = [];
    await this.agent.runAgent(parameters).catch((error) => {
      this.ending = `error: ${error.payload ?? error.message}`;
    });
    for (const toolCallId of this.pending) {
      this.agent.addMessage({ id: crypto.randomUUID(), role: "tool", toolCallId, content: PLACE });
    }
    if (this.pending.length) await this.run();
  }

  load() {
    return this.run();
  }

  send(content) {
    this.agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    const cancel = ({ id }) => ({ interruptId: id, status: "cancelled" });
    return this.run({ resume: this.agent.pendingInterrupts.map(cancel) });
  }

  upload(files) {
    const parts = files.map(({ name, type, data }) => ({
      type: type.startsWith("image/") ? "image" : "document",
      source: { type: "data", value: data, mimeType: type },
      metadata: { filename: name },
    }));
    return this.send([{ type: "text", text: "See." }, ...parts]);
  }

  redo() {
    return this.run({ forwardedProps: { redo: true } });
  }

  edit(content) {
    const { messages } = this.agent;
    const last = messages.findLast((x) => x.role === "user");
    this.agent.setMessages(messages.map((x) => (x === last ? { ...x, content } : x)));
    return this.redo();
  }

  get interrupts() {
    return [...this.agent.pendingInterrupts, ...(this.offered ?? [])];
  }

  get quotes() {
    return this.interrupts.map((x) => x.message);
  }

  decide(payload) {
    const answer = ({ id }) => ({ interruptId: id, status: "resolved", payload });
    return this.run({ resume: this.interrupts.map(answer) });
  }

  close() {
    this.agent.abortRun();
  }

  get status() {
    if (this.agent.state.tasks !== "mine") throw new Error("The page's own state is gone.");
    return this.agent.state.turnstate;
  }

  get lines() {
    const { messages } = this.agent;
    const fate = (id) => {
      const result = messages.find((x) => x.toolCallId === id)?.content;
      if (result?.startsWith('{"state"')) return JSON.parse(result).error;
      return result ?? (this.interrupts.some((x) => x.toolCallId === id) ? "asks" : "open");
    };
    const said = ({ role, content }) =>
      Array.isArray(content)
        ? content.map(({ text, source, metadata }) =>
            source
              ? `${metadata.filename}: ${dataUrl(source.mimeType, source.value)}`
              : `${role}: ${text}`,
          )
        : `${role}: ${content}`;
    return messages
      .filter((x) => x.role !== "tool")
      .flatMap((x) => x.toolCalls?.map((call) => `${call.function.name}: ${fate(call.id)}`) ?? said(x));
  }
}

class VercelPage {
  constructor(id, headers, changed) {
    this.history = () => fetch(`${url}${id}/messages`, { headers });
    const state = {
      status: "ready",
      messages: [],
      snapshot: structuredClone,
      pushMessage: (message) => state.replaceMessage(state.messages.length, message),
      replaceMessage(index, message) {
        state.messages[index] = structuredClone(message);
        changed();
      },
    };
    this.chat = new ai.AbstractChat({
      id,
      state,
      transport: new ai.DefaultChatTransport({ api: url, headers }),
      sendAutomaticallyWhen: (chat) =>
        ai.lastAssistantMessageIsCompleteWithToolCalls(chat) ||
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat),
      onToolCall: ({ toolCall: { toolName, toolCallId } }) => {
        this.chat.addToolOutput({ tool: toolName, toolCallId, output: PLACE });
      },
      onData: ({ data }) => changed(progressLine(data)),
      onFinish: ({ finishReason }) => {
        const words = { stop: "normal", "tool-calls": "asks" };
        this.ending = words[finishReason] ?? `error: ${this.chat.error?.message}`;
        this.finished?.();
      },
    });
  }

  async load() {
    const response = await this.history();
    if (response.ok) {
      const messages = (this.chat.messages = await response.json());
      if (messages.length) await ai.validateUIMessages({ messages });
    }
    await this.chat.resumeStream();
    if (this.chat.error) this.ending = `error: ${this.chat.error.message}`;
  }

  send(text) {
    return this.chat.sendMessage({ text });
  }

  upload(files) {
    const part = ({ name, type, data }) => ({
      type: "file",
      mediaType: type,
      filename: name,
      url: dataUrl(type, data),
    });
    return this.chat.sendMessage({ text: "See.", files: files.map(part) });
  }

  redo() {
    return this.chat.regenerate();
  }

  edit(text) {
    const { id } = this.chat.messages.findLast((x) => x.role === "user");
    return this.chat.sendMessage({ text, messageId: id });
  }

  async decide(answer) {
    const finished = new Promise((resolve) => (this.finished = resolve));
    for (const { state, approval } of this.chat.lastMessage.parts) {
      if (state !== "approval-requested") continue;
      await this.chat.addToolApprovalResponse({ id: approval.id, ...answer });
    }
    await finished;
  }

  close() {
    this.chat.stop();
  }

  get status() {
    return this.chat.lastMessage?.metadata;
  }

  get quotes() {
    const parts = this.chat.messages.flatMap((x) => x.parts);
    return parts.filter((x) => x.state === "approval-requested").map((x) => x.approval.requestReason);
  }

  get lines() {
    const fates = {
      "input-available": "open",
      "approval-requested": "asks",
      "output-denied": "The call was denied.",
    };
    return this.chat.messages.flatMap(({ role, parts }) =>
      parts.map((part) => {
        if (part.type === "steering-message") return `user: ${part.parts[0].text}`;
        if (part.type === "file") return `${part.filename}: ${part.url}`;
        if (!ai.isToolUIPart(part)) return `${part.type === "text" ? role : part.type}: ${part.text}`;
        return `${ai.getToolName(part)}: ${fates[part.state] ?? part.errorText ?? part.output}`;
      }),
    );
  }
}

let page, seen, work, check;
const changed = (...notes) => {
  for (const line of [...page.lines, ...notes]) seen.add(line);
  check?.();
};
for await (const line of createInterface({ input: process.stdin })) {
  const { command, argument, until } = JSON.parse(line);
  const appeared = new Promise((resolve) => (check = () => seen.has(until) && resolve()));
  if (command === "open") {
    const Page = protocol === "ag_ui" ? AgUiPage : VercelPage;
    [page, seen] = [new Page("chat-7", { "x-user": argument }, changed), new Set()];
  } else if (command === "stop") {
    const headers = { "x-user": "ann", "content-type": "application/json" };
    await fetch(`${url}stop`, { method: "POST", headers, body: JSON.stringify({ id: "chat-7" }) });
  } else if (command !== "wait") {
    work = page[command](argument);
  }
  await Promise.race([work, appeared]);
  const { lines, status, ending, quotes } = page;
  console.log(JSON.stringify({ lines, status, ending, quotes, seen: [...seen] }));
}
