name: call
doc: The life of one tool call.
initial: requested
normal_path: [requested, queued, running, succeeded]
folded: [skipped, repeated, forbidden]

# Diagrams draw each group as one box, with the arrows that `overview` names.
groups:
  checking:
    doc: Before it may start.
    states: [screening, quoting, claiming]
  asking:
    doc: Someone must agree.
    states: [awaiting_approval, awaiting_confirmation]
  waiting:
    doc: The work goes on elsewhere.
    states: [awaiting_result, held]
  recovering:
    doc: A retry or a check.
    states: [backing_off, reconciling]
  not_run:
    doc: turnstate did not run the tool.
    states: [invalid, forbidden, blocked, denied, duplicate, repeated, contested, skipped,
             handed_over]

overview:
  - {source: queued, dest: checking, label: is checked}
  - {source: checking, dest: queued, label: passes}
  - {source: requested, dest: queued, label: is valid}
  - {source: queued, dest: asking, label: needs a yes}
  - {source: asking, dest: queued, label: gets it}
  - {source: unknown, dest: queued, label: it did not happen}
  - {source: queued, dest: running, label: may start}
  - {source: running, dest: recovering, label: is interrupted}
  - {source: recovering, dest: running, label: tries again}
  - {source: running, dest: unknown, label: is lost}
  - {source: unknown, dest: succeeded, label: it happened}
  - {source: running, dest: succeeded, label: returns}
  - {source: running, dest: waiting, label: defers}
  - {source: waiting, dest: succeeded, label: the result comes}
  - {source: running, dest: failed, label: declines}
  - {source: running, dest: errored, label: reports an error}
  - {dest: not_run, label: "rules, denials, repeats, stops"}

states:
  requested:
    kind: working
    doc: The model asked for it.
    next: vet
    triggers: [taken]
  queued:
    kind: working
    doc: Allowed to run, and waiting for its turn.
    triggers: [start, taken, in_doubt, stop]
  screening:
    kind: working
    doc: The hooks are being asked about it.
    on_enter: ask_hooks
    triggers: [passed, blocked, withheld, stop, recover]
  quoting:
    kind: working
    doc: The tool's `confirm` function is being asked what the call would do.
    on_enter: ask_for_quote
    triggers: [quoted, declined, withheld, stop, recover]
  claiming:
    kind: working
    doc: Another run is at work on its business key, and it waits for what comes of that.
    on_enter: await_key
    triggers: [claimed, in_doubt, withheld, stop, recover]
  running:
    kind: working
    doc: The tool was started.
    on_enter: run_tool
    triggers: [returned, declined, errored, interrupted, deferred, delivered, held, withheld,
               stop, recover]
    entered_by: [start, waited, forward, stop]
  backing_off:
    kind: working
    doc: An idempotent call was interrupted and will be tried again with the same key.
    on_enter: wait
    triggers: [waited, returned, delivered, stop, recover]
    ignores: [declined, errored, deferred]
  reconciling:
    kind: working
    doc: The tool's reconciler is being asked what happened.
    on_enter: reconcile
    triggers: [applied, not_applied, cannot_tell, returned, delivered, stop, recover]
    ignores: [declined, errored, deferred]
  awaiting_approval:
    kind: waiting
    doc: A person must allow or deny it.
    on_enter: note_ruling
    triggers: [approve, edit, deny, expired, supersede, start, stop]
  awaiting_confirmation:
    kind: waiting
    doc: The user must say yes to its quote.
    on_enter: [note_ruling, note_quote]
    triggers: [confirm, edit, deny, expired, supersede, start, stop]
  awaiting_result:
    kind: waiting
    doc: The tool has started something, and its result will come from outside.
    triggers: [delivered, failed_outside, expired, stop]
  unknown:
    kind: waiting
    doc: It was started and may have had its effect.
    triggers: [applied, not_applied, returned, declined, delivered, failed_outside, recover, stop]
    ignores: [waited, cannot_tell, errored, deferred]
  held:
    kind: waiting
    doc: The agent behind it waits for an approval or a settlement.
    triggers: [forward, stop]
  succeeded: {kind: final, accepting: true, doc: It has a result., on_enter: move_task}
  duplicate: {kind: final, doc: The same response holds this write already. It never started.}
  contested: {kind: final,
              doc: "Another call has its business key, or may have. It never started."}
  repeated: {kind: final, doc: The same write already has a receipt. It never started.,
             on_enter: move_task}
  forbidden: {kind: final, doc: A task file does not allow it now. It never started.,
              on_enter: note_ruling}
  errored: {kind: final, doc: "It reported an error, possibly after some effect.",
            on_enter: move_task}
  handed_over: {kind: final, doc: "It was approved, and is the server's to run."}
  failed: {kind: final, doc: It had no effect and gave no result., on_enter: move_task}
  invalid: {kind: final, doc: Unknown tool or bad arguments. It never started.}
  blocked: {kind: final, doc: A hook stopped it. It never started.}
  denied: {kind: final, doc: A person said no. It never started.}
  skipped: {kind: final, doc: The run was stopped first. It had no effect.}

transitions:
  - {source: requested, trigger: vet, conditions: is_invalid, dest: invalid}
  - {source: requested, trigger: vet, conditions: is_repeat, dest: null, after: take_receipt}
  - {source: requested, trigger: vet, conditions: has_twin, dest: queued}  # Nobody is asked twice.
  # An earlier call may yet supply what a rule lacks, so such a call is judged when its turn comes.
  - {source: requested, trigger: vet, conditions: needs_approval,
     unless: [awaits_hooks, breaks_a_rule, needs_consent], dest: awaiting_approval}
  - {source: requested, trigger: vet, dest: queued}

  # Nobody is asked about a call that could not start anyway.
  - {source: &asking [awaiting_approval, awaiting_confirmation], trigger: start,
     conditions: verdict_is_final, unless: task_allows, dest: forbidden}
  # One question covers all the calls of a response. Each is quoted again when its turn comes.
  - {source: queued, trigger: start, conditions: [joins_question, awaits_hooks], dest: screening}
  - {source: queued, trigger: start, conditions: [joins_question, awaits_quote], dest: quoting}
  - {source: queued, trigger: start, conditions: joins_question, dest: awaiting_confirmation}
  # `start` is offered to each of these calls after every event. The first rows keep the order:
  # a write, or a read that moves the task or sets a fact, waits until every call before it has
  # ended. Calls of one tool whose results come from outside may wait side by side.
  - {source: &unstarted [queued, awaiting_approval, awaiting_confirmation], trigger: start,
     conditions: write_must_wait, dest: null}
  - {source: *unstarted, trigger: start, conditions: moves_task, unless: earlier_calls_ended,
     dest: null}
  - {source: *unstarted, trigger: start, conditions: only_reads, unless: reads_may_start,
     dest: null}
  - {source: queued, trigger: start, conditions: is_stopping, dest: skipped}
  - {source: queued, trigger: start, conditions: owner_is_leaving, dest: null}
  - {source: *unstarted, trigger: start, conditions: was_overtaken_by_ending, dest: skipped}
  - {source: queued, trigger: start, conditions: awaits_hooks, dest: screening}
  - {source: queued, trigger: start, conditions: is_repeat, dest: null, after: take_receipt}
  - {source: queued, trigger: start, unless: task_allows, dest: forbidden}
  - {source: *asking, trigger: start, dest: null, after: note_changed_ruling}
  - {source: queued, trigger: start, conditions: is_duplicate, dest: duplicate}
  - {source: queued, trigger: start, conditions: key_is_contested, dest: null, after: refuse_key}
  - {source: queued, trigger: start, conditions: [key_is_busy, may_wait_for_key], dest: claiming}
  - {source: queued, trigger: start, conditions: key_is_busy, dest: null, after: refuse_key}
  # The user comes first, so that nobody approves what the user does not want.
  - {source: queued, trigger: start, conditions: awaits_quote, dest: quoting}
  - {source: queued, trigger: start, conditions: lacks_consent, dest: awaiting_confirmation}
  - {source: queued, trigger: start, conditions: needs_approval, unless: was_approved,
     dest: awaiting_approval}
  - {source: queued, trigger: start, conditions: runs_on_server, dest: handed_over}
  - {source: queued, trigger: start, conditions: repeats_errored_write, unless: was_approved,
     dest: awaiting_approval}
  - {source: queued, trigger: start, dest: running, after: note_ruling}
  - {source: *unstarted, trigger: stop, dest: skipped}

  - {source: awaiting_approval, trigger: approve, conditions: others_must_agree, dest: null}
  - {source: awaiting_approval, trigger: [approve, edit], dest: queued}
  - {source: awaiting_confirmation, trigger: [confirm, edit], dest: queued}
  - {source: *asking, trigger: [deny, expired, supersede], dest: denied}

  - {source: [screening, quoting], trigger: recover, conditions: came_to_stop, dest: skipped}
  - {source: screening, trigger: [passed, recover], dest: queued}
  - {source: screening, trigger: blocked, dest: blocked}
  - {source: quoting, trigger: [quoted, recover], dest: queued}
  - {source: quoting, trigger: declined, dest: failed}
  - {source: [screening, quoting], trigger: [withheld, stop], dest: skipped}

  - {source: [requested, queued], trigger: taken, dest: repeated}
  - {source: [queued, claiming], trigger: in_doubt, dest: contested}
  - {source: claiming, trigger: recover, conditions: came_to_stop, dest: skipped}
  - {source: claiming, trigger: [claimed, recover], dest: queued}
  - {source: claiming, trigger: [withheld, stop], dest: skipped}

  # `recover`: the run has a new owner. It leaves a call alone if a person is about to say what
  # became of it, if its thread lives in another process, or if it only came to cancel the run.
  - {source: &started [running, backing_off, reconciling], trigger: recover,
     conditions: has_verdict, dest: unknown}
  # An inner run has a journal of its own, which keeps its writes from starting twice.
  - {source: running, trigger: recover, conditions: delegates, dest: null, after: run_tool}
  - {source: *started, trigger: recover, conditions: is_at_work_elsewhere, dest: unknown}
  - {source: *started, trigger: recover, conditions: came_to_stop, unless: only_reads,
     dest: unknown}
  - {source: unknown, trigger: recover, conditions: has_verdict, dest: null}
  - {source: unknown, trigger: recover, conditions: is_at_work_elsewhere, dest: null}
  - {source: unknown, trigger: recover, conditions: came_to_stop, dest: null}
  # Otherwise it carries on what is safe to carry on.
  - {source: backing_off, trigger: recover, dest: null, after: wait}
  - {source: running, trigger: recover, conditions: [only_reads, is_due, tries_left],
     unless: came_to_stop, dest: queued}
  - {source: running, trigger: recover, conditions: only_reads, dest: failed}
  - {source: [running, unknown], trigger: recover, conditions: [is_idempotent, tries_left],
     unless: [is_stopping, quote_may_change], dest: backing_off}
  - {source: [running, unknown], trigger: recover, conditions: has_reconciler, dest: reconciling}
  - {source: reconciling, trigger: recover, conditions: has_reconciler, dest: null,
     after: reconcile}
  - {source: [running, reconciling], trigger: recover, dest: unknown}
  - {source: unknown, trigger: recover, dest: null}

  # `withheld`: a stop came while the start was being recorded, so the tool was not called.
  - {source: running, trigger: withheld, conditions: has_lost_try, dest: unknown}
  - {source: running, trigger: withheld, dest: skipped}
  - {source: running, trigger: stop, dest: null, after: interrupt}
  - {source: [running, backing_off, reconciling, unknown], trigger: returned, dest: succeeded}
  # A ToolError speaks for one try only. An earlier try may still have had the effect.
  - {source: [running, unknown], trigger: declined, unless: has_lost_try, dest: failed}
  - {source: running, trigger: declined, conditions: delegates, dest: failed}
  - {source: running, trigger: [errored, interrupted], conditions: only_reads, dest: failed}
  - {source: running, trigger: errored, unless: has_lost_try, dest: errored}
  - {source: running, trigger: errored, conditions: delegates, dest: errored}
  - {source: running, trigger: interrupted, conditions: [is_idempotent, tries_left],
     unless: [is_stopping, quote_may_change], dest: backing_off}
  - {source: running, trigger: [interrupted, declined], conditions: has_reconciler,
     unless: is_stopping, dest: reconciling}
  - {source: running, trigger: [interrupted, declined, errored], dest: unknown}
  - {source: unknown, trigger: [declined, stop], dest: null}

  # To stop waiting does not stop what the tool has started.
  - {source: running, trigger: deferred, unless: is_stopping, dest: awaiting_result}
  - {source: running, trigger: deferred, conditions: only_reads, dest: skipped}
  - {source: running, trigger: deferred, dest: unknown}
  - {source: [running, backing_off, reconciling, awaiting_result, unknown], trigger: delivered,
     dest: succeeded}
  # An error speaks for one try only, and one from outside does not say for which.
  - {source: [awaiting_result, unknown], trigger: failed_outside, conditions: was_started_again,
     unless: only_reads, dest: unknown}
  - {source: [awaiting_result, unknown], trigger: failed_outside, dest: failed}
  - {source: awaiting_result, trigger: stop, conditions: only_reads, dest: skipped}
  - {source: awaiting_result, trigger: expired, conditions: only_reads, dest: failed}
  - {source: awaiting_result, trigger: expired, conditions: has_reconciler, dest: reconciling}
  - {source: awaiting_result, trigger: [expired, stop], dest: unknown}

  # An inner run can come to wait at the very moment when the outer one is stopped.
  - {source: running, trigger: held, conditions: is_stopping, unless: holds_unknown_effect,
     dest: null, after: run_tool}
  - {source: running, trigger: held, dest: held}
  - {source: held, trigger: forward, dest: running}
  - {source: held, trigger: stop, conditions: holds_unknown_effect, dest: null}
  - {source: held, trigger: stop, dest: running}

  - {source: backing_off, trigger: waited, conditions: owner_is_leaving, dest: null}
  - {source: backing_off, trigger: waited, dest: running}
  - {source: [backing_off, reconciling], trigger: stop, dest: unknown}

  # Whether to believe a reconciler or a person. "It happened" is always believed.
  # "It did not happen" cannot be true of a tool whose thread is still at work.
  - {source: [reconciling, unknown], trigger: applied, dest: succeeded}
  - {source: reconciling, trigger: not_applied, conditions: is_still_running, dest: unknown}
  - {source: unknown, trigger: not_applied, conditions: is_still_running, dest: null}
  - {source: reconciling, trigger: not_applied, conditions: tries_left, dest: queued}
  - {source: reconciling, trigger: not_applied, dest: failed}
  - {source: unknown, trigger: not_applied, dest: queued}
  - {source: reconciling, trigger: cannot_tell, dest: unknown}

promises:
  - says: A started write cannot start again without evidence.
    source: running
    dest: running
    needs: [not_applied, is_idempotent, only_reads, held]
  - says: A write starts only when every call before it has ended or waits for a result from
      outside, so none follows one in doubt.
    source: queued
    dest: [running, handed_over]
    needs: not write_must_wait
  - says: A call that waits for approval cannot start without it.
    source: awaiting_approval
    dest: [running, handed_over]
    needs: [approve, edit]
  - says: No call starts without the user's yes to its quote, if it needs one.
    source: queued
    dest: [running, handed_over]
    needs: not lacks_consent
  - says: The quote that is compared with the yes is the one that holds as the call starts.
    source: queued
    dest: [running, handed_over]
    needs: not awaits_quote
  - says: No call is tried again unasked if its quote may have changed.
    source: [running, unknown]
    dest: backing_off
    needs: not quote_may_change
  - says: A call that waits for the user's yes goes on only with it, or to be quoted anew.
    source: awaiting_confirmation
    dest: [running, handed_over]
    needs: [confirm, edit]
  - says: No call starts unless the hooks have passed it, with the arguments that it has then.
    source: [requested, awaiting_approval, awaiting_confirmation]
    dest: [running, handed_over]
    needs: not awaits_hooks
  - says: An edited call is put to the task machine again.
    source: awaiting_approval
    dest: running
    needs: task_allows
  - says: No call starts unless the task machine allows it.
    dest: running
    needs: task_allows
  - says: No call starts while another has its business key.
    dest: running
    needs: not key_is_contested
  - says: No call starts while another run is at work on its business key.
    dest: running
    needs: not key_is_busy
