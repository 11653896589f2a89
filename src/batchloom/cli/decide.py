"""`batchloom decide`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from batchloom.cli.output import JsonFlag, print_json, printable, progress_bars

if TYPE_CHECKING:
    from batchloom.inference.decisions import Answer


def decide(
    run: str,
    records: str,
    /,
    *,
    think: Annotated[bool, Parameter(negative="--no-think")] = False,
    max_chain_tokens: int | None = None,
    seed: int = 0,
    batch_tokens: int = 4096,
    device: str = "auto",
    json: JsonFlag = False,
) -> None:
    """Answer questions with a decision model: a probability for each option, and a confidence.

    Parameters
    ----------
    run
        The folder that `batchloom train` wrote.
    records
        Decision records or a plain table: a file, folder or glob. Labels are not needed.
    think
        Sample a reasoning chain before each answer.
    max_chain_tokens
        The longest chain; by default the run's own limit.
    seed
        Seeds the chains.
    batch_tokens
        The most token slots in one batch.
    device
        auto, cpu, cuda or cuda:N.
    """
    from batchloom.inference.decisions import Decider

    decider = Decider(run, device=device)
    with progress_bars() as progress:
        answers = decider(
            records,
            think=think,
            max_chain_tokens=max_chain_tokens,
            seed=seed,
            batch_tokens=batch_tokens,
            progress=progress,
        )
    if json:
        print_json({"answers": [asdict(answer) for answer in answers]})
    else:
        for answer in answers:
            print(printable(_described(answer)))


def _described(answer: "Answer") -> str:
    name = f"{answer.record_id} {answer.question_id}".strip()
    units = {"noul": "P(true) = ", "score": "level "}
    shown = answer.answer if isinstance(answer.answer, str) else f"{units[answer.type]}{answer.answer:.2f}"
    lines = [f"{name}: {shown} (confidence {answer.confidence:.2f})"]
    if answer.chain is not None:
        lines.append(f"  thought{'' if answer.closed else ', cut short'}: {' '.join(answer.chain.split())}")
    return "\n".join(lines + [f"  {probability:6.1%}  {key}" for key, probability in answer.probabilities.items()])
