name: ollama
doc: Ollama's own /api/chat. A wire word is the `done_reason` on the line that says `done`.
extends: loop

transitions:
  - {source: generating, trigger: wire.stop, conditions: has_client_calls, dest: pending_tool}
  - {source: generating, trigger: wire.stop, dest: answered}
  - {source: generating, trigger: [wire.load, wire.unload], dest: unrecognized,
     why: Ollama loaded or unloaded the model and generated nothing.}

  # Requests forbid Ollama to drop messages, so a full window shows as an error or as `length`.
  - {source: generating, trigger: [http_error, stream_error],
     conditions: [context_overflowed, safe_to_regenerate, may_widen_window], unless: too_many_bytes,
     dest: ready, after: widen_window}
  - {source: generating, trigger: wire.length,
     conditions: [filled_window, safe_to_regenerate, may_widen_window],
     dest: ready, after: widen_window}
  - {source: generating, trigger: wire.length,
     conditions: [filled_window, safe_to_regenerate, may_compact], dest: compacting}
  - {source: generating, trigger: wire.length, conditions: filled_window, dest: incomplete,
     why: The response filled the context window.}
  - {source: generating, trigger: wire.length, conditions: [safe_to_regenerate, may_raise_cap],
     dest: ready, after: raise_cap}
  - {source: generating, trigger: wire.length, dest: incomplete,
     why: The response hit the token cap.}

promises:
  - says: No lost, cut, refused or unknown ending leads to a tool or an answer.
    source: generating
    trigger: [wire.length, wire.load, wire.unload]
    dest: [pending_tool, answered]
    needs: generating
