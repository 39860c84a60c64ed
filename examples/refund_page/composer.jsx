// The box in which a message is written or edited, with its files.
import { convertFileListToFileUIParts } from "ai";

export const EMPTY_DRAFT = { text: "", files: [] };
export const isEmpty = (draft) => !draft.text.trim() && draft.files.length === 0;
const TYPES = "image/png,image/jpeg,image/gif,image/webp,application/pdf";

export function Composer({ draft, setDraft, send, stop }) {
  const canSend = send && !isEmpty(draft);

  function submit(event) {
    event.preventDefault();
    if (canSend) send();
  }

  // Stop takes the place of Send, so the second half of a double click must not count.
  function stopUnlessBySlip(event) {
    if (event.detail < 2) stop();
  }

  async function attach({ target }) {
    const added = await convertFileListToFileUIParts(target.files);
    target.value = "";
    setDraft((now) => ({ ...now, files: [...now.files, ...added] }));
  }

  function remove(file) {
    setDraft({ ...draft, files: draft.files.filter((other) => other !== file) });
  }

  return (
    <form onSubmit={submit}>
      <div className="actions">
        {draft.messageId && (
          <button type="button" onClick={() => setDraft(EMPTY_DRAFT)}>
            Cancel the edit
          </button>
        )}
        {draft.files.map((file, place) => (
          <button type="button" key={place} onClick={() => remove(file)}>
            Remove {file.filename}
          </button>
        ))}
      </div>
      <label>
        Attach
        <input type="file" accept={TYPES} multiple onChange={attach} />
      </label>
      <input
        type="text"
        aria-label="Message"
        placeholder="Message"
        value={draft.text}
        onChange={({ target }) => setDraft({ ...draft, text: target.value })}
      />
      {stop && (
        <button type="button" onClick={stopUnlessBySlip}>
          Stop
        </button>
      )}
      {!stop && (
        <button className="primary" disabled={!canSend}>
          Send
        </button>
      )}
    </form>
  );
}
