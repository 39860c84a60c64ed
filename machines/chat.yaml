name: chat
doc: Chat Completions. A wire word is the `finish_reason` of the first choice.
extends: loop

transitions:
  # Several servers end a turn that has calls with `stop`.
  - {source: generating, trigger: [wire.tool_calls, wire.stop], conditions: has_client_calls,
     dest: pending_tool}
  - {source: generating, trigger: wire.tool_calls, dest: unrecognized,
     why: "The finish reason is tool_calls, but the response holds no call."}
  - {source: generating, trigger: wire.stop, dest: answered}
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
              wire.error]
    dest: [pending_tool, answered]
    needs: generating
