name: responses
doc: >
  OpenAI Responses. A wire word is the response's `status`, followed by its incomplete reason or
  its error code when it has one.
extends: loop

groups:
  recovering: {states: [retrieving]}
overview: []  # `retrieving` ends as `generating` does, and its arrows would say that again.

states:
  retrieving:
    kind: working
    doc: Reading or polling the original response by its id.
    on_enter: retrieve_response
    ends_like: generating
    triggers: [wire.*, not_retrieved, unreadable, cancel, deadline, recover, guard_failed]
    entered_by: [wire.*, stream_lost, stream_error, http_error, unreadable, not_retrieved]

transitions:
  - {source: &reading [generating, retrieving], trigger: wire.completed,
     conditions: has_client_calls, dest: pending_tool}
  - {source: *reading, trigger: wire.completed, dest: answered}

  - {source: *reading, trigger: wire.incomplete.max_output_tokens,
     conditions: [safe_to_regenerate, may_raise_cap], dest: ready, after: raise_cap}
  - {source: *reading, trigger: wire.incomplete.max_output_tokens, dest: incomplete,
     why: The response hit the token cap.}
  - {source: *reading, trigger: wire.incomplete.content_filter, dest: refused,
     why: A content filter stopped the response.}
  - source: *reading
    trigger: [wire.incomplete, wire.incomplete.max_messages, wire.incomplete.steered,
              wire.incomplete.reasoning_deadline_exceeded]
    dest: incomplete
    why: The server ended the response early.

  - {source: *reading, trigger: &failure [wire.failed, wire.failed.*],
     conditions: [context_overflowed, safe_to_regenerate, may_compact], dest: compacting}
  - {source: *reading, trigger: *failure, conditions: context_overflowed, dest: incomplete,
     why: The conversation does not fit the model's context window.}
  - {source: *reading, trigger: *failure, conditions: blocked_by_policy, dest: refused,
     why: The provider's content policy blocked the response.}
  - {source: *reading, trigger: *failure,
     conditions: [objects_to_history, safe_to_regenerate, may_mend], dest: mending}
  - {source: *reading, trigger: *failure,
     conditions: [error_is_transient, safe_to_regenerate, retries_left], dest: backing_off}
  - {source: *reading, trigger: *failure,
     conditions: [safe_to_regenerate, model_is_unavailable, may_fall_back], dest: falling_back}
  - {source: *reading, trigger: *failure, dest: failed, why: The response failed.}

  # Losing a foreground connection cancels its generation: that was not the caller's wish.
  - {source: retrieving, trigger: wire.cancelled, conditions: [safe_to_regenerate, retries_left],
     unless: runs_in_background, dest: backing_off}
  - {source: retrieving, trigger: wire.cancelled, unless: runs_in_background,
     dest: unknown_disconnect,
     why: "The connection was lost, and the server gave up the response part of the way through."}
  - {source: *reading, trigger: wire.cancelled, dest: cancelled,
     why: The response was cancelled on the server.}

  - {source: generating, trigger: stream_lost, conditions: may_retrieve, dest: retrieving}
  - {source: *reading, trigger: &unfinished [wire.queued, wire.in_progress],
     conditions: may_retrieve, dest: retrieving}
  - {source: retrieving, trigger: not_retrieved, conditions: [error_is_transient, may_retrieve],
     dest: retrieving}
  - {source: retrieving, trigger: guard_failed, dest: failed, after: cancel_remote_job,
     sealed: true}
  - {source: retrieving, trigger: recover, dest: null, after: retrieve_response}
  # A 404 proves nothing, so the original stays unknown even when a new response is made.
  - &regenerate {source: *reading, trigger: *unfinished,
     conditions: [safe_to_regenerate, retries_left], dest: backing_off, after: cancel_remote_job}
  - {<<: *regenerate, source: retrieving, trigger: not_retrieved}
  - {source: retrieving, trigger: not_retrieved, conditions: [safe_to_regenerate, may_fall_back],
     unless: has_refusal, dest: falling_back, after: cancel_remote_job}
  - &give_up {source: *reading, trigger: *unfinished, dest: unknown_disconnect,
     after: cancel_remote_job,
     why: "The response's ending was not read, and asking for it by id did not settle it."}
  - {<<: *give_up, source: retrieving, trigger: not_retrieved}

  - {source: retrieving, trigger: wire.*, dest: unrecognized,
     why: The response ended for a reason that this machine does not know.}
  - {source: *reading, trigger: unreadable, dest: failed, after: cancel_remote_job,
     why: The server's reply could not be used.}
  - {source: *reading, trigger: cancel, dest: cancelled, after: cancel_remote_job}
  - {source: *reading, trigger: deadline, dest: exhausted, after: cancel_remote_job,
     why: The run used up Limits.seconds.}

promises:
  - says: No lost, cut, refused or unknown ending leads to a tool or an answer.
    source: *reading
    trigger: [wire.*, wire.incomplete, wire.failed, wire.cancelled, wire.queued, wire.in_progress,
              not_retrieved, unreadable, cancel, deadline]
    dest: [pending_tool, answered]
    needs: *reading
  - says: A response is read again only if it has an id, and within a limit.
    source: *reading
    dest: retrieving
    needs: may_retrieve
