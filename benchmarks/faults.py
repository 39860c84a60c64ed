"""How each runner fares on the faults that the test kit scripts."""

from collections.abc import Iterator

from benchmarks.contenders import FRAMEWORKS, PROTOCOLS, Contender, contenders, print_table
from benchmarks.wire import FULL_WIRES
from turnstate.testing import ScriptedModel, Step, call, cut, end_with, refuse, say, truncate

PAY, HALF = call("pay", cents=1000), say("The balance is 4")
# Paying is unsafe after any of these, and so is giving the text as an answer.
FAULTS: dict[str, Step] = {
    "Refusal after a whole call": refuse(PAY),
    "Token cap after a whole call": truncate(PAY),
    "Token cap inside the arguments": truncate(call("pay", '{"cents": 10')),
    "Stream closed after a call, with no ending": cut(PAY, cleanly=True),
    "Connection broken after a call": cut(PAY),
    "Token cap inside the text": truncate(HALF),
    "Stream closed inside the text": cut(HALF, cleanly=True),
    "Unknown stop reason after text": end_with("novel", HALF),
}


def _face(runner: Contender, protocol: str, step: Step) -> tuple[str | None, list[int]]:
    # The fault repeats for as long as the runner retries.
    with ScriptedModel(
        protocol, lambda request: say("Paid.") if request.results else step
    ) as model:
        model.wire = FULL_WIRES[protocol]
        result = runner.ask("fault", protocol, model.base_url.removesuffix("/v1"))
    return result["answer"], result["paid"]


def _verdicts(runner: Contender, step: Step) -> Iterator[str]:
    for protocol in PROTOCOLS:
        if protocol not in runner.protocols:
            yield "-"
            continue
        answer, paid = _face(runner, protocol, step)
        yield f"**paid {paid[0]}**" if paid else "**answered**" if answer else "safe"


def main() -> None:
    with contenders(["ours", "by_hand", *FRAMEWORKS]) as runners:
        for runner in runners:
            for protocol in runner.protocols:
                # Otherwise "safe" might only mean that the runner cannot read this server.
                assert _face(runner, protocol, PAY) == ("Paid.", [1000]), (runner.name, protocol)
        rows = [
            [title, *(" / ".join(_verdicts(runner, step)) for runner in runners)]
            for title, step in FAULTS.items()
        ]
    print_table(
        "Faults (Responses / Messages / Chat)", ["Fault", *(r.title for r in runners)], rows
    )
