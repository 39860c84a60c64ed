name: messages
doc: Anthropic Messages. A wire word is the `stop_reason`, trusted once `message_stop` is read.
extends: loop

overview:
  - {source: generating, dest: paused_server_turn, label: pauses}
  - {source: paused_server_turn, dest: ready, label: goes on}

states:
  paused_server_turn:
    kind: working
    doc: The server's own tool loop paused. The turn goes back unchanged and nothing runs locally.
    next: continue
    entered_by: wire.*

vetoes:
  - {instead_of: paused_server_turn, conditions: has_client_calls, dest: unrecognized,
     why: "The server paused its turn, yet left a client call waiting."}
  - {instead_of: paused_server_turn, conditions: has_unknown_items, dest: unrecognized,
     why: The response holds a block of an unknown type that may need an answer.}

transitions:
  - {source: generating, trigger: [wire.tool_use, wire.end_turn], conditions: has_client_calls,
     dest: pending_tool}
  - {source: generating, trigger: wire.tool_use, conditions: [safe_to_regenerate, retries_left],
     unless: [has_unknown_items, has_cut_items, used_whole_cap], dest: backing_off}
  - {source: generating, trigger: wire.tool_use, dest: unrecognized,
     why: "The stop reason is tool_use, but the response holds no call."}
  - {source: generating, trigger: [wire.end_turn, wire.stop_sequence], dest: answered}
  - {source: generating, trigger: [wire.pause_turn, wire.compaction], dest: paused_server_turn}
  - {source: paused_server_turn, trigger: continue, dest: ready, after: keep_turn, sealed: true}
  - {source: generating, trigger: wire.refusal, dest: refused, why: The model declined.}

  - {source: generating, trigger: wire.max_tokens, conditions: [safe_to_regenerate, may_raise_cap],
     dest: ready, after: raise_cap}
  - {source: generating, trigger: wire.max_tokens, dest: incomplete,
     why: The response hit the token cap.}
  - {source: generating, trigger: wire.model_context_window_exceeded,
     conditions: [safe_to_regenerate, may_compact], dest: compacting}
  - {source: generating, trigger: wire.model_context_window_exceeded, dest: incomplete,
     why: The response filled the model's context window.}
  - {source: generating, trigger: wire.server_timeout, dest: incomplete,
     why: The server's time limit cut the response short.}

  - {source: generating, trigger: wire.schema_enforcement_failed,
     conditions: [safe_to_regenerate, retries_left], dest: backing_off}
  - {source: generating, trigger: wire.schema_enforcement_failed, dest: failed,
     why: The server could not keep the response to its schema.}

promises:
  - says: No lost, cut, refused or unknown ending leads to a tool or an answer.
    source: generating
    trigger: [wire.*, wire.max_tokens, wire.refusal, wire.model_context_window_exceeded,
              wire.server_timeout, wire.schema_enforcement_failed]
    dest: [pending_tool, answered, paused_server_turn]
    needs: generating
  - says: A paused turn is neither an answer nor a reason to run a tool.
    source: generating
    trigger: [wire.pause_turn, wire.compaction]
    dest: [pending_tool, answered]
    needs: generating
