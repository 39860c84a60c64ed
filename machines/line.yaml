name: line
doc: A message's life in its conversation's line, from its arrival until its own run begins.
initial: sent
normal_path: [sent, in_line, at_front]

# Diagrams draw each group as one box, with the arrows that `overview` names.
groups:
  interrupting:
    doc: It ends what is ahead of it.
    states: [replacing, declining]
  endings:
    doc: Its own run does not begin.
    states: [taken_in, withdrawn, blocked, left]

overview:
  - {source: sent, dest: at_front, label: the line is clear}
  - {source: sent, dest: in_line, label: runs are ahead}
  - {source: in_line, dest: at_front, label: they have ended}
  - {source: sent, dest: interrupting, label: replaces them}
  - {source: in_line, dest: interrupting, label: does not say yes to their question}
  - {source: interrupting, dest: at_front, label: they have stopped}
  - {dest: endings, label: "it steers a run, or is refused, blocked or held up"}

# The front is the first run of the line that has not ended. A store fires `look` inside the
# transaction that acts on it: when a message arrives, and again whenever the line has moved.
states:
  sent:
    kind: working
    doc: It has reached the store, which has kept nothing yet.
    triggers: [look]
  in_line:
    kind: waiting
    doc: It is stored, and runs ahead of it have not ended.
    triggers: [look, heard, fail]
  replacing:
    kind: waiting
    doc: It is stored, and has told the runs ahead of it to stop.
    triggers: [look, fail]
  declining:
    kind: waiting
    doc: It is stored, and has declined the calls that the run ahead asked the user about.
    triggers: [look, fail]
  at_front: {kind: final, accepting: true, doc: Every run ahead has ended. Its own run begins.}
  taken_in: {kind: final, doc: Another run has taken the message in.}
  withdrawn: {kind: final, doc: "The message was not accepted, and is in no history."}
  blocked: {kind: final, doc: "A hook has blocked it, so its run ends without a turn."}
  left:
    kind: final
    doc: Nobody waits for it now. It stays in the line for whoever carries the conversation on.

transitions:
  # A prompt that a hook has blocked is about to end. It waits only to decline an open question,
  # since it may have been a no.
  - {source: sent, trigger: look, conditions: prompt_was_blocked, dest: in_line}
  - {source: &unbegun [sent, in_line, replacing, declining], trigger: look,
     conditions: line_is_clear, dest: at_front}
  - {source: [in_line, declining], trigger: look, conditions: prompt_was_blocked,
     unless: front_asks_user, dest: blocked}
  - {source: in_line, trigger: look, conditions: [prompt_was_blocked, front_is_anothers],
     dest: blocked}

  # While the front asks the user for a yes, the next message is the answer, whatever its if_busy.
  # If that was cancelled before it could decline, no later message is a yes.
  - {source: sent, trigger: look, conditions: follows_lost_answer,
     unless: [front_is_anothers, has_messages_ahead], dest: in_line}
  - {source: sent, trigger: look, conditions: front_asks_user,
     unless: [front_is_anothers, has_messages_ahead], dest: in_line, after: note_question}
  - {source: sent, trigger: look, conditions: front_asks_user,
     unless: [front_is_anothers, rejects, replaces], dest: in_line, after: note_question}
  - {source: sent, trigger: look, conditions: [front_asks_user, rejects, line_is_abandoned],
     unless: front_is_anothers, dest: in_line, after: note_question}
  - {source: in_line, trigger: look, conditions: [question_is_open, next_is_interrupted],
     dest: null, after: adopt_next}
  - {source: in_line, trigger: look, conditions: [question_is_open, has_messages_ahead],
     dest: null, after: wait}
  - {source: in_line, trigger: look, conditions: [question_is_open, may_answer], unless: is_judged,
     dest: null, after: judge}
  - {source: in_line, trigger: look, conditions: [question_is_open, may_answer, says_yes],
     dest: null, after: confirm}
  - {source: [in_line, declining], trigger: look, conditions: question_is_open,
     unless: [front_is_in_doubt, front_awaits_write, front_is_anothers], dest: declining,
     after: supersede}

  - {source: sent, trigger: look, conditions: [steers, front_takes_it_in], dest: in_line,
     after: post}
  - {source: sent, trigger: look, conditions: replaces,
     unless: [front_is_in_doubt, front_awaits_write, front_is_anothers], dest: replacing,
     after: stop}
  - {source: sent, trigger: look, conditions: front_waits, dest: withdrawn, after: refuse}
  # A run that is at work can be stopped, whoever's it is.
  - {source: sent, trigger: look, conditions: replaces, dest: replacing, after: stop}
  # Or a process that has died would make the conversation busy for ever.
  - {source: sent, trigger: look, conditions: rejects, unless: line_is_abandoned, dest: withdrawn,
     after: refuse}
  - {source: sent, trigger: look, dest: in_line}

  - {source: in_line, trigger: look, conditions: [steers, front_waits, front_takes_it_in],
     dest: left, after: post}
  - {source: replacing, trigger: look, conditions: front_waits,
     unless: [front_is_in_doubt, front_awaits_write, front_is_anothers, has_obstacle], dest: null,
     after: [stop, supersede]}

  # Only a person can move the line on. A sender who has gone cannot send the message again.
  - {source: [in_line, replacing], trigger: look, conditions: [is_held_up, sender_is_detached],
     dest: null, after: wait}
  - {source: [in_line, replacing], trigger: look, conditions: [is_held_up, sender_is_gone],
     dest: left, after: refuse}
  - {source: in_line, trigger: look, conditions: is_held_up, dest: withdrawn, after: refuse}
  # It has stopped others, so an error would not mean that nothing has changed.
  - {source: [replacing, declining], trigger: look, conditions: is_held_up, dest: left}

  - {source: in_line, trigger: look, conditions: [steers, front_is_interrupted, front_takes_it_in],
     dest: null, after: [post, adopt]}
  - {source: in_line, trigger: look, conditions: [steers, front_takes_it_in], dest: null,
     after: [post, wait]}
  - {source: [in_line, declining], trigger: look, conditions: front_is_interrupted, dest: null,
     after: adopt}
  - {source: [in_line, declining], trigger: look, dest: null, after: wait}
  - {source: replacing, trigger: look, conditions: front_is_interrupted, dest: null,
     after: [stop, adopt]}
  - {source: replacing, trigger: look, dest: null, after: [stop, wait]}

  - {source: in_line, trigger: heard, dest: taken_in}
  # Its owner has met an error. A sender who hears of that will send the message again.
  - {source: &stored [in_line, replacing, declining], trigger: fail, conditions: sender_waits,
     dest: withdrawn}
  - {source: *stored, trigger: fail, dest: left}

# A promise with `action` is about the paths whose first row has one of those actions.
promises:
  - says: No message begins before every run ahead of it has ended.
    dest: at_front
    needs: line_is_clear
  - says: No message passes a write in doubt.
    source: *unbegun
    action: supersede
    dest: &anywhere [in_line, replacing, declining, at_front, taken_in, withdrawn, blocked, left]
    needs: not front_is_in_doubt
  - says: No message ends the wait for a write's result.
    source: *unbegun
    action: supersede
    dest: *anywhere
    needs: not front_awaits_write
  - says: No message denies the calls of another agent's run.
    source: *unbegun
    action: supersede
    dest: *anywhere
    needs: not front_is_anothers
  - says: A refused message has changed nothing. It has stopped no run, and denied no call.
    source: *unbegun
    action: [stop, supersede]
    dest: withdrawn
    needs: fail
  - says: A message is left only with a run that owes all that its own would.
    source: *unbegun
    action: post
    dest: *anywhere
    needs: front_takes_it_in
  - says: A yes counts only from the user who was asked, and only after the question was put.
    source: *unbegun
    action: confirm
    dest: *anywhere
    needs: may_answer
  - says: No message confirms a call unless it says yes.
    source: *unbegun
    action: confirm
    dest: *anywhere
    needs: says_yes
