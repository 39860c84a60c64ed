name: chat
doc: Chat Completions. A wire word is the `finish_reason` of the first choice.
extends: loop

transitions:
  # Several servers end a turn that has calls with `stop`, or have their own words for an ending.
  - {source: generating, trigger: &calls [wire.tool_calls, wire.tool_call, wire.tool_use],
     conditions: has_client_calls, dest: pending_tool}
  - {source: generating, conditions: has_client_calls, dest: pending_tool,
     trigger: &stop [wire.stop, wire.eos, wire.eos_token, wire.end_turn, wire.stop_sequence,
                     wire.STOP]}
  - {source: generating, trigger: *stop, dest: answered}
  # The server's parser has dropped the call.
  - {source: generating, trigger: *calls, conditions: [safe_to_regenerate, retries_left],
     unless: [has_refusal, used_whole_cap], dest: backing_off}
  - {source: generating, trigger: *calls, dest: unrecognized,
     why: "The finish reason asks for tools to be run, but the response holds no call."}
  - {source: generating, trigger: wire.malformed_function_call,
     conditions: [safe_to_regenerate, retries_left], dest: backing_off}
  - {source: generating, trigger: wire.malformed_function_call, dest: failed,
     why: The model kept writing a call that the server could not parse.}
  - {source: generating, trigger: wire.content_filter, dest: refused,
     why: A content filter stopped the response.}
  - {source: generating, trigger: wire.function_call, dest: unrecognized,
     why: "The server used the deprecated function_call shape, which has no call id."}

  - {source: generating, trigger: wire.length, conditions: [safe_to_regenerate, may_raise_cap],
     dest: ready, after: raise_cap}
  - {source: generating, trigger: wire.length, dest: incomplete,
     why: The response hit the token cap or filled the context window.}

  # Words of other servers, which the OpenAI SDK does not list.
  - {source: generating, trigger: [wire.abort, wire.repetition], dest: incomplete,
     why: The server cut the response short.}
  - {source: generating, trigger: wire.error, dest: failed,
     why: The server reported an error during the response.}

promises:
  - says: No lost, cut, refused or unknown ending leads to a tool or an answer.
    source: generating
    trigger: [wire.length, wire.content_filter, wire.function_call, wire.abort, wire.repetition,
              wire.error, wire.malformed_function_call]
    dest: [pending_tool, answered]
    needs: generating
