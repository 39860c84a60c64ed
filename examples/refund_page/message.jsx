// One message: its text, files and calls. Whatever a user or a model wrote is shown as plain text.
import { getToolName, isToolUIPart } from "ai";

const TITLES = { find_order: "Look up the order", issue_refund: "Pay the refund" };
const FATES = {
  "input-available": "Not finished",
  "approval-requested": "Needs your yes",
  "approval-responded": "Sending your answer",
  "output-available": "Done",
  "output-denied": "Declined by you",
};
const DENIALS = { not_approved: "Denied by a supervisor", expired: "Nobody answered in time" };

export function Message({ message, progress, decide }) {
  return (
    <article className={message.role}>
      {message.parts.map((part, place) => {
        if (part.type === "text") return <p key={place}>{part.text}</p>;
        if (part.type === "file") return <File key={place} file={part} />;
        if (!isToolUIPart(part)) return null;
        return <Call key={place} call={part} news={progress[part.toolCallId]} decide={decide} />;
      })}
    </article>
  );
}

function File({ file }) {
  if (file.mediaType.startsWith("image/")) return <img src={file.url} alt={file.filename} />;
  return (
    <a href={file.url} download={file.filename}>
      {file.filename}
    </a>
  );
}

function Call({ call, news, decide }) {
  const progress = call.state === "input-available" ? news?.message : null;
  const denial = DENIALS[call.approval?.reason];
  const answer = (approved) => () => decide({ id: call.approval.id, approved });
  return (
    <section className="call">
      <b>{TITLES[getToolName(call)] ?? getToolName(call)}</b>
      <span>{progress ?? call.errorText ?? denial ?? FATES[call.state]}</span>
      {call.state === "approval-requested" && (
        <div>
          <p>{call.approval.requestReason}</p>
          <button className="primary" disabled={!decide} onClick={answer(true)}>
            Yes, refund
          </button>
          <button disabled={!decide} onClick={answer(false)}>
            No
          </button>
        </div>
      )}
    </section>
  );
}
