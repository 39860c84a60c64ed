name: loop
doc: What the four protocols share. Each of them extends this file with its own wire words.
abstract: true
initial: ready
normal_path: [ready, generating, pending_tool, ready, generating, answered, completed]
folded: [cancel, guard_failed, exhausted, cancelled, blocked]

# Diagrams draw each group as one box, with the arrows that `overview` names.
groups:
  recovering:
    doc: The request is tried again.
    states: [backing_off, compacting, summarising, mending, falling_back]
  waiting:
    doc: For a person or a result.
    states: [awaiting_approval, awaiting_confirmation, awaiting_result, unknown_effect]
  taking_turns:
    doc: Between messages or agents.
    states: [queued, handing_off]
  endings:
    doc: The other ways to end.
    states: [awaiting_user, rejected, blocked, unrecognized, failed, exhausted, cancelled]

overview:
  - {source: answered, dest: ready, label: needs repair}
  - {source: generating, dest: recovering, label: an error}
  - {source: recovering, dest: ready, label: tries again}
  - {source: ready, dest: generating, label: asks the model}
  - {source: generating, dest: answered, label: answers}
  - {source: answered, dest: completed, label: passes the checks}
  - {source: generating, dest: pending_tool, label: calls tools}
  - {source: pending_tool, dest: ready, label: their results}
  - {source: pending_tool, dest: waiting, label: must wait}
  - {source: waiting, dest: pending_tool, label: resumed}
  - {source: ready, dest: taking_turns, label: is queued}
  - {source: taking_turns, dest: ready, label: gets its turn}
  - {source: generating, dest: refused, label: declines}
  - {source: generating, dest: incomplete, label: is cut short}
  - {source: generating, dest: unknown_disconnect, label: the stream is lost}
  - {dest: endings, label: "limits, cancels, lasting errors"}

states:
  ready:
    kind: working
    doc: About to send. Limits are checked here.
    next: send
    triggers: [admit, recover, cancel, deadline, guard_failed]
    entered_by: [wire.*, not_sent, http_error, stream_error, stream_lost, unreadable, not_retrieved,
                 waited, calls_settled, checks_passed, checks_failed, continue, admit, compacted,
                 not_compacted, summarised, mended, switched, resume]
  queued:
    kind: working
    doc: An earlier message of the conversation is still being dealt with.
    triggers: [admit, cancel, deadline]
    entered_by: send
  generating:
    kind: working
    doc: A response is under way. Its text is only a preview.
    on_enter: request_response
    triggers: [wire.*, not_sent, http_error, stream_error, stream_lost, unreadable, call_closed,
               cancel, deadline, recover, guard_failed]
    entered_by: send
  backing_off:
    kind: working
    doc: Waiting before a new attempt.
    on_enter: wait
    triggers: [waited, cancel, deadline, recover, guard_failed]
    entered_by: [wire.*, not_sent, http_error, stream_error, stream_lost, unreadable, not_retrieved,
                 checks_failed, not_mended]
  compacting:
    kind: working
    doc: The conversation is too long, and what the model is shown of it is being made smaller.
    on_enter: compact
    triggers: [compacted, not_compacted, summary_due, cancel, deadline, recover, guard_failed]
    entered_by: [send, wire.*, http_error, stream_error, summarised, not_mended, recover]
  summarising:
    kind: working
    doc: A model is writing a summary of the conversation's beginning.
    on_enter: ask_for_summary
    triggers: [summarised, cancel, deadline, recover]
    entered_by: summary_due
  mending:
    kind: working
    doc: The server rejects a part of the history, which is being left out or replaced.
    on_enter: mend
    triggers: [mended, not_mended, cancel, deadline, recover, guard_failed]
    entered_by: [send, wire.*, http_error, stream_error, not_compacted]
  falling_back:
    kind: working
    doc: The model is down, limited or out of credit. The next one is about to take the turn.
    triggers: [switched, cancel, deadline]
    entered_by: [wire.*, not_sent, http_error, stream_error, stream_lost, not_retrieved,
                 not_mended]
  handing_off:
    kind: working
    doc: Another agent is about to take the conversation.
    triggers: [switched, cancel, deadline]
    entered_by: calls_settled
  pending_tool:
    kind: working
    doc: The response is complete but the task is not. Client calls are due.
    next: dispatch
    triggers: [calls_settled, cancel, deadline, recover, guard_failed]
    entered_by: [wire.*, resume, supersede, cancel, deadline]
  answered:
    kind: working
    doc: A whole answer exists and is being checked.
    on_enter: check_answer
    triggers: [checks_passed, checks_failed, blocked, cancel, deadline, recover, guard_failed]
    entered_by: [wire.*, calls_settled, resume]
  awaiting_approval:
    kind: waiting
    doc: A person must allow or deny a call.
    triggers: [resume, supersede, cancel, deadline]
    entered_by: calls_settled
  awaiting_confirmation:
    kind: waiting
    doc: The user has been told what the calls would do, and must say yes.
    on_enter: tell_user
    triggers: [resume, supersede, cancel, deadline]
    entered_by: calls_settled
  awaiting_result:
    kind: waiting
    doc: A call's result will come from outside.
    triggers: [resume, supersede, cancel, deadline]
    entered_by: calls_settled
  unknown_effect:
    kind: waiting
    doc: A call that may write was started, and its result is not known.
    triggers: [resume, cancel, deadline]
    entered_by: [calls_settled, checks_passed, checks_failed]
  completed: {kind: final, accepting: true, doc: The answer passed every check.,
              entered_by: checks_passed, on_enter: tell_user}
  awaiting_user: {kind: final, entered_by: checks_failed, on_enter: tell_user,
                  doc: "The answer is sound, but the task is not done. It is the user's turn."}
  rejected: {kind: final, doc: Whole answers kept failing the checks.}
  blocked: {kind: final, doc: A hook stopped the prompt or the answer.}
  refused: {kind: final, doc: The model or a filter declined.}
  incomplete: {kind: final, doc: The response or the prompt was cut short.}
  unknown_disconnect: {kind: final, doc: No trusted ending was read.}
  unrecognized: {kind: final, doc: The response has a reason or an item that is not known here.}
  failed: {kind: final, doc: The provider said no or could not be reached.}
  exhausted: {kind: final, doc: A limit was reached.}
  cancelled: {kind: final, doc: The caller stopped the run.}

# A label that says "all is well" is not believed against these facts. Each veto is put ahead of
# every wire row, in any file, that leads to one of its `instead_of` states.
vetoes:
  - {instead_of: &normal [answered, pending_tool], conditions: has_refusal, dest: refused,
     why: The model declined.}
  # Only a server that can be asked will also tell if the smaller prompt is still cut.
  - {instead_of: *normal, conditions: [server_cut_prompt, safe_to_regenerate, may_compact],
     dest: compacting}
  - {instead_of: *normal, conditions: prompt_was_cut, dest: incomplete,
     why: "The context window overflowed, and the server dropped part of the conversation. On
           Ollama, raise OLLAMA_CONTEXT_LENGTH or use the ollama: protocol, which widens the window."}
  - {instead_of: *normal, conditions: prompt_may_be_cut, dest: incomplete,
     why: "Ollama's /v1 endpoints drop part of a conversation that is too long, and the server did
           not say whether this one was. The ollama: protocol needs no such question."}
  - {instead_of: *normal, conditions: [used_whole_cap, safe_to_regenerate, may_raise_cap],
     dest: ready, after: raise_cap}
  - {instead_of: *normal, conditions: used_whole_cap, dest: incomplete,
     why: "The server reported a normal ending, but the response used the whole token cap."}
  - {instead_of: *normal, conditions: has_cut_items, dest: incomplete,
     why: "The server reported a normal ending, but marked part of the response as unfinished."}
  - {instead_of: *normal, conditions: has_unknown_items, dest: unrecognized,
     why: The response holds an item of an unknown type that may need an answer.}
  - {instead_of: answered, conditions: has_client_calls, dest: unrecognized,
     why: "The response holds tool calls, but its stop reason does not ask for them to be run."}

transitions:
  - {source: ready, trigger: send, conditions: prompt_was_blocked, dest: blocked, sealed: true,
     why: "A hook blocked the prompt, so it was neither stored nor sent."}
  - {source: ready, trigger: send, conditions: awaits_turn, dest: queued, sealed: true}
  - {source: queued, trigger: admit, dest: ready, after: take_turn, sealed: true}
  - {source: ready, trigger: admit, dest: null, after: [take_turn, send_now], sealed: true}
  - {source: queued, trigger: cancel, dest: cancelled, sealed: true}
  - {source: queued, trigger: deadline, dest: exhausted, sealed: true,
     why: &out_of_time The run used up Limits.seconds.}

  # An owner that is letting the run go starts nothing. The next one goes on from here.
  - {source: ready, trigger: send, conditions: owner_is_leaving, dest: null, sealed: true}
  - {source: ready, trigger: send, unless: making_progress, dest: exhausted,
     why: "The model kept making the same calls and getting the same results (Limits.repeats). If
           a tool is meant to be polled, declare it with polls."}
  - {source: ready, trigger: send, unless: tokens_left, dest: exhausted,
     why: The run used up Limits.total_tokens.}
  - {source: ready, trigger: send, unless: cost_left, dest: exhausted,
     why: The run used up Limits.cost.}
  - {source: ready, trigger: send, unless: usage_is_known, dest: exhausted,
     why: "The server did not say what a turn used, so the run's budget cannot be enforced."}
  - {source: ready, trigger: send, conditions: [follows_refusal, may_mend], dest: mending}
  - {source: ready, trigger: send, conditions: [outgrows_context, may_compact, turns_left],
     dest: compacting}
  - {source: ready, trigger: send, conditions: [has_messages, turns_left], dest: generating,
     after: hear_messages}
  - {source: ready, trigger: send, conditions: turns_left, dest: generating}
  - {source: ready, trigger: send, dest: exhausted, why: The run used up Limits.turns.}

  - {source: generating, trigger: wire.*, dest: unrecognized,
     why: The response ended for a reason that this machine does not know.}
  - {source: generating, trigger: call_closed, conditions: may_read_early, dest: null,
     after: start_early_read}
  - {source: generating, trigger: call_closed, dest: null}

  # The request provably never started, so sending it again is always harmless.
  - {source: generating, trigger: not_sent, conditions: [error_is_transient, retries_left],
     dest: backing_off}
  - {source: generating, trigger: not_sent, conditions: [error_is_transient, may_fall_back],
     dest: falling_back}
  - {source: generating, trigger: not_sent, conditions: turn_was_lost, dest: unknown_disconnect,
     why: "A response was lost, and the server could not be reached again."}
  - {source: generating, trigger: not_sent, dest: failed, why: The request could not be sent.}

  # The server may have lost what it was holding for us. The journal has all of it.
  - {source: generating, trigger: http_error, conditions: [was_shortened, never_started],
     unless: error_is_transient, dest: ready}
  - {source: generating, trigger: http_error,
     conditions: [objects_to_cap, never_started, may_adjust_cap], dest: ready, after: adjust_cap}
  - {source: generating, trigger: http_error, conditions: [too_many_bytes, never_started, may_mend],
     dest: mending}
  - {source: generating, trigger: http_error,
     conditions: [context_overflowed, never_started, may_compact], dest: compacting}
  - {source: generating, trigger: [http_error, stream_error],
     conditions: [context_overflowed, safe_to_regenerate, may_compact], dest: compacting}
  - {source: generating, trigger: http_error,
     conditions: [context_overflowed, never_started, follows_overflow, may_mend], dest: mending}
  - {source: generating, trigger: [http_error, stream_error], conditions: context_overflowed,
     dest: incomplete, why: &too_long The conversation does not fit the model's context window.}
  - {source: generating, trigger: [http_error, stream_error], conditions: blocked_by_policy,
     dest: refused, why: The provider's content policy blocked the request.}
  - {source: generating, trigger: http_error, conditions: [never_started, may_concede], dest: ready,
     after: concede}
  - {source: generating, trigger: http_error,
     conditions: [objects_to_history, never_started, may_mend], dest: mending}
  - {source: generating, trigger: [http_error, stream_error],
     conditions: [objects_to_history, safe_to_regenerate, may_mend], unless: call_was_malformed,
     dest: mending}
  - {source: generating, trigger: [http_error, stream_error],
     conditions: [call_was_malformed, safe_to_regenerate, retries_left], dest: backing_off}
  - {source: generating, trigger: [http_error, stream_error],
     conditions: [call_was_malformed, safe_to_regenerate], dest: failed,
     why: The model kept writing a call that the server could not parse.}
  - {source: generating, trigger: http_error,
     conditions: [never_started, error_is_transient, retries_left], dest: backing_off}
  - {source: generating, trigger: [http_error, stream_error],
     conditions: [error_is_transient, safe_to_regenerate, retries_left], dest: backing_off}
  - {source: generating, trigger: http_error,
     conditions: [never_started, model_is_unavailable, may_fall_back], dest: falling_back}
  - {source: generating, trigger: [http_error, stream_error],
     conditions: [safe_to_regenerate, model_is_unavailable, may_fall_back], dest: falling_back}
  - {source: generating, trigger: http_error, unless: [never_started, safe_to_regenerate],
     dest: unknown_disconnect,
     why: "The server failed, and a server tool may already have had effects."}
  - {source: generating, trigger: http_error, conditions: [turn_was_lost, error_is_transient],
     dest: unknown_disconnect, why: "A response was lost, and the server did not recover."}
  - {source: generating, trigger: http_error, dest: failed,
     why: The server turned the request down.}
  - {source: generating, trigger: stream_error, dest: failed,
     why: The server reported an error during the response.}
  - {source: generating, trigger: unreadable, dest: failed,
     why: The server's reply could not be used.}

  - {source: generating, trigger: stream_lost, conditions: [safe_to_regenerate, retries_left],
     dest: backing_off}
  - {source: generating, trigger: stream_lost, conditions: [safe_to_regenerate, may_fall_back],
     unless: has_refusal, dest: falling_back}
  - {source: generating, trigger: stream_lost, dest: unknown_disconnect,
     why: The response ended without the protocol's terminal signal.}

  - {source: backing_off, trigger: waited, dest: ready}
  - {source: [falling_back, handing_off], trigger: switched, dest: ready, after: switch,
     sealed: true}

  - {source: compacting, trigger: compacted, dest: ready, after: keep_compaction, sealed: true}
  - {source: compacting, trigger: summary_due, conditions: may_compact, dest: summarising,
     sealed: true}
  - {source: summarising, trigger: summarised, conditions: [summary_is_whole, summary_is_shorter],
     dest: ready, after: keep_summary, sealed: true}
  - {source: summarising, trigger: [summarised, recover], dest: compacting, sealed: true}
  # Limits.context_tokens is a wish. Only the server knows what does not fit.
  - {source: compacting, trigger: not_compacted, unless: must_compact, dest: ready}
  - {source: compacting, trigger: not_compacted, conditions: [follows_overflow, may_mend],
     unless: too_many_bytes, dest: mending}
  - {source: compacting, trigger: [not_compacted, summary_due], dest: incomplete, why: *too_long}

  - {source: mending, trigger: mended, dest: ready, sealed: true}
  - {source: mending, trigger: not_mended, conditions: [too_many_bytes, may_compact],
     dest: compacting}
  - {source: mending, trigger: not_mended, conditions: context_overflowed, dest: incomplete,
     why: *too_long}
  - {source: mending, trigger: not_mended, conditions: [error_is_transient, retries_left],
     dest: backing_off}
  - {source: mending, trigger: not_mended, conditions: [model_is_unavailable, may_fall_back],
     dest: falling_back}
  - {source: mending, trigger: not_mended, dest: failed, why: The server turned the request down.}

  - {source: pending_tool, trigger: dispatch, unless: has_client_calls, dest: unrecognized,
     why: "The response asks for tools to be run, but holds no call."}
  - {source: pending_tool, trigger: dispatch, conditions: has_unhandled_calls, dest: unrecognized,
     why: The response waits for the client to do something that this agent has no handler for.}
  - {source: pending_tool, trigger: dispatch, conditions: tool_calls_left, dest: null,
     after: [keep_turn, open_calls]}
  - {source: pending_tool, trigger: dispatch, dest: exhausted,
     why: The calls of this turn would go past Limits.tool_calls.}

  # Once calls are open, no file that extends this one can come between them and their results.
  # A stop during calls waits for each call to say what became of it.
  - {source: pending_tool, trigger: [cancel, deadline], dest: null, after: stop_calls,
     sealed: true}
  - {source: pending_tool, trigger: calls_settled, conditions: has_unknown_effect,
     dest: unknown_effect, sealed: true}
  - {source: pending_tool, trigger: calls_settled, conditions: was_cancelled, dest: cancelled,
     after: return_results, sealed: true}
  - {source: pending_tool, trigger: calls_settled, conditions: ran_out_of_time, dest: exhausted,
     after: return_results, why: *out_of_time, sealed: true}
  - {source: pending_tool, trigger: calls_settled, conditions: owner_is_leaving, dest: null,
     sealed: true}
  # Any answer but a yes ends the run, which must not cut the wait for a result short.
  - {source: pending_tool, trigger: calls_settled, conditions: awaits_confirmation,
     unless: awaits_result, dest: awaiting_confirmation, sealed: true}
  - {source: pending_tool, trigger: calls_settled, conditions: awaits_approval,
     dest: awaiting_approval, sealed: true}
  - {source: pending_tool, trigger: calls_settled, conditions: awaits_result,
     dest: awaiting_result, sealed: true}
  - {source: pending_tool, trigger: calls_settled, conditions: has_ending_call, dest: answered,
     after: return_results, sealed: true}
  - {source: pending_tool, trigger: calls_settled, conditions: [has_handoff, handoffs_left],
     dest: handing_off, after: return_results, sealed: true}
  - {source: pending_tool, trigger: calls_settled, conditions: has_handoff, dest: exhausted,
     after: return_results, sealed: true,
     why: The agents kept handing the conversation on (Limits.handoffs).}
  - {source: pending_tool, trigger: calls_settled, dest: ready, after: return_results,
     sealed: true}

  - {source: &awaiting [awaiting_approval, awaiting_confirmation, awaiting_result], trigger: resume,
     unless: resume_brought_news, dest: null, sealed: true}
  - {source: *awaiting, trigger: resume, dest: pending_tool, sealed: true}
  # `supersede`: a new run goes on with the conversation, without the approvals.
  - {source: awaiting_approval, trigger: supersede, unless: [has_inner_runs, awaits_result],
     dest: cancelled, after: [supersede_calls, stop_calls, return_results], sealed: true,
     why: The conversation went on without the approval.}
  - {source: awaiting_confirmation, trigger: supersede, unless: has_inner_runs, dest: cancelled,
     after: [supersede_calls, stop_calls, return_results], sealed: true,
     why: "The user's next message was no yes, so the calls were declined."}
  - {source: *awaiting, trigger: supersede, dest: pending_tool,
     after: [supersede_calls, stop_calls], sealed: true}
  - {source: awaiting_approval, trigger: cancel, unless: [has_inner_runs, awaits_result],
     dest: cancelled, after: [stop_calls, return_results], sealed: true}
  - {source: awaiting_confirmation, trigger: cancel, unless: has_inner_runs, dest: cancelled,
     after: [stop_calls, return_results], sealed: true}
  # Inner runs end first, so that a crash cannot leave one waiting under a run that has ended.
  - {source: *awaiting, trigger: [cancel, deadline], dest: pending_tool, after: stop_calls,
     sealed: true}
  - {source: unknown_effect, trigger: resume, conditions: has_unknown_effect, dest: null,
     sealed: true}
  # An answer has waited for a word on a server's write. If that did not happen, it is no answer.
  - {source: unknown_effect, trigger: resume, conditions: [waited_for_server, was_cancelled],
     dest: cancelled, sealed: true}
  - {source: unknown_effect, trigger: resume,
     conditions: [waited_for_server, server_write_did_not_happen], unless: has_ending_call,
     dest: ready, after: send_now, sealed: true}
  - {source: unknown_effect, trigger: resume, conditions: waited_for_server, dest: answered,
     sealed: true}
  - {source: unknown_effect, trigger: resume, dest: pending_tool, sealed: true}
  - {source: unknown_effect, trigger: [cancel, deadline], conditions: has_unknown_effect,
     dest: null, after: stop_calls, sealed: true}
  - {source: unknown_effect, trigger: cancel, conditions: waited_for_server, dest: cancelled,
     sealed: true}
  - {source: unknown_effect, trigger: deadline, conditions: waited_for_server, dest: exhausted,
     why: *out_of_time, sealed: true}
  - {source: unknown_effect, trigger: [cancel, deadline], dest: pending_tool, after: stop_calls,
     sealed: true}

  - {source: answered, trigger: blocked, dest: blocked, sealed: true,
     why: A hook blocked the answer.}
  - {source: answered, trigger: [checks_passed, checks_failed],
     conditions: has_unknown_server_write, dest: unknown_effect, sealed: true}
  # Where a call's result is the answer, its turn is kept already, and no request follows.
  - {source: answered, trigger: checks_passed, conditions: has_ending_call, dest: completed,
     sealed: true, why: "A call ended the run, and its result passed every check."}
  - {source: answered, trigger: checks_failed,
     conditions: [has_ending_call, is_chat, lacks_only_evidence], dest: awaiting_user, sealed: true}
  - {source: answered, trigger: checks_failed, conditions: has_ending_call, dest: rejected,
     sealed: true, why: "A call ended the run, and its result did not pass the checks."}
  # A message from `send` has no run of its own, so this one goes on for it.
  - {source: answered, trigger: checks_passed, conditions: has_sent_messages, dest: ready,
     after: [keep_turn, hear_messages], sealed: true}
  - {source: answered, trigger: checks_failed, conditions: [lacks_only_evidence, has_sent_messages],
     dest: ready, after: [keep_turn, hear_messages], sealed: true}
  - {source: answered, trigger: checks_passed, dest: completed, after: keep_turn}
  - {source: answered, trigger: checks_failed, conditions: [is_chat, lacks_only_evidence],
     dest: awaiting_user, after: keep_turn}
  - {source: answered, trigger: checks_failed, conditions: [can_be_repaired, repairs_left],
     dest: ready, after: [keep_turn, ask_for_repair]}
  - {source: answered, trigger: checks_failed, dest: rejected, after: keep_turn,
     why: The answer did not pass the checks.}

  # A new owner has found the run at work. A response that was under way is a lost stream.
  - {source: ready, trigger: recover, dest: null, after: send_now}
  - {source: generating, trigger: recover, dest: null, after: lose_response}
  - {source: backing_off, trigger: recover, dest: null, after: wait}
  - {source: compacting, trigger: recover, dest: null, after: compact}
  - {source: mending, trigger: recover, dest: null, after: mend}
  - {source: pending_tool, trigger: recover, dest: null, sealed: true}
  - {source: answered, trigger: recover, dest: null, after: check_answer}

  - source: &stoppable [ready, generating, backing_off, compacting, summarising, mending,
                        falling_back, handing_off, answered]
    trigger: cancel
    dest: cancelled
  - {source: *stoppable, trigger: deadline, dest: exhausted, why: *out_of_time}
  - {source: [ready, generating, backing_off, compacting, mending, pending_tool, answered],
     trigger: guard_failed, dest: failed, sealed: true}

# The checker proves these of this file and of every file that extends it. Each path from `source`
# to `dest` that begins with `trigger` must pass one of the states, triggers, guards or actions
# in `needs`. `not GUARD` asks for a place where that guard does not hold.
promises:
  - says: "`completed` is reached only through `answered`."
    dest: completed
    needs: answered
  - says: No answer is accepted while the effect of a server's write is unknown.
    source: answered
    dest: [completed, awaiting_user]
    needs: not has_unknown_server_write
  - says: "`awaiting_user` is reached only with an answer that lacks nothing but evidence."
    dest: awaiting_user
    needs: lacks_only_evidence
  - says: Every regeneration is guarded against effects on the server.
    source: generating
    dest: generating
    needs: [safe_to_regenerate, never_started, not_sent, keep_turn, return_results,
            server_write_did_not_happen]
  - says: No lost, cut, refused or unknown ending leads to a tool or an answer.
    source: generating
    trigger: [wire.*, not_sent, http_error, stream_error, stream_lost, unreadable, cancel, deadline]
    dest: [pending_tool, answered]
    needs: [request_response, retrieve_response]
  - says: Calls and answers come only from a new response.
    source: [ready, backing_off, compacting, summarising, mending, falling_back, handing_off,
             answered]
    dest: [pending_tool, answered]
    needs: [request_response, has_unknown_server_write]
  - says: No model takes over while a server's tool may have acted.
    source: generating
    dest: falling_back
    needs: may_fall_back
  - says: A summary is used only if it is whole.
    source: summarising
    dest: ready
    needs: [summary_is_whole, compacting]
  - says: Every handoff is within Limits.handoffs.
    source: pending_tool
    dest: handing_off
    needs: handoffs_left
  - says: Every request is within Limits.turns.
    source: ready
    dest: generating
    needs: turns_left
  - says: Every call gets its result before the next request.
    source: pending_tool
    dest: generating
    needs: [return_results, waited_for_server]
