"""`generate`: continuing text, a chat or a sequence of blocks with a run's language model."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from batchloom.blocks import TOKENS, Block, BlockSequence
from batchloom.errors import BadRecord, ModelError, UsageError
from batchloom.files import StrPath
from batchloom.inference.sampling import Sampling, sample_tokens, seeded_generator, within_context
from batchloom.inference.stepping import model_stepper
from batchloom.models.transformer import BlockTransformer
from batchloom.models.transformer_fields import class_count
from batchloom.models.transformer_runs import load_language_model
from batchloom.readers import as_text
from batchloom.runs import Run
from batchloom.tokenizer import ChatTemplate, Tokenizer


@dataclass(frozen=True)
class Generation:
    """`text` follows the prompt. If the model `stopped` by itself, the last of `ids` is its end marker."""

    prompt: str
    text: str
    ids: list[int]
    stopped: bool

    def __str__(self) -> str:
        return self.text


def generate(
    run: StrPath | Run,
    prompt: str | Sequence[str],
    *,
    max_new_tokens: int = 200,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    chat: bool | None = None,
    device: str = "auto",
) -> Any:
    """Return a `Generation` for one prompt, or a list of them for a list, sampled side by side.

    With `chat`, a prompt is a user's message; by default it is one if the run's sources are all chats. A prompt that
    spells a control token stays text. Only the run's folder is needed.
    """
    sampling, prompts = Sampling(temperature, top_k, top_p), [prompt] if isinstance(prompt, str) else list(prompt)
    run = run if isinstance(run, Run) else Run(run)
    run.require_kind("block", "transformers", purpose="generating")
    if run.kind == "block" and not all(TOKENS in run.config[role] for role in ("inputs", "targets")):
        raise ModelError(
            f"The model in {run.path} does not predict text tokens. Continue a file of blocks with --blocks-out, "
            "or use `batchloom speak` for speech."
        )
    tokenizer, model = run.tokenizer, load_language_model(run, device)
    try:
        for text in prompts:
            as_text(text, "the prompt")
        if all(source["kind"] == "chat" for source in run.recipe["sources"].values()) if chat is None else chat:
            encoded, stops = _chat_prompts(run, prompts)
        else:
            # A model needs something to start from, and a document follows the end of another.
            before = tokenizer.markers()[0]
            encoded = [before + ids or [tokenizer.eos_id or 0] for ids in tokenizer.encode_batch(prompts)]
            stops = []
    except BadRecord as error:
        raise UsageError(f"The prompt cannot be used: {error.cause}. Change it, or pass --no-chat.") from error
    results = sample_tokens(
        model,
        encoded,
        max_new_tokens=within_context(model, max(map(len, encoded), default=0), max_new_tokens),
        sampling=sampling,
        stop_ids=stops if tokenizer.eos_id is None else [*stops, tokenizer.eos_id],
        allowed_ids=range(tokenizer.vocab_size),
        generator=seeded_generator(seed),
    )
    generations = [
        Generation(text, _following(tokenizer, ids, new.ids[: len(new.ids) - new.stopped]), new.ids, new.stopped)
        for text, ids, new in zip(prompts, encoded, results, strict=True)
    ]
    return generations[0] if isinstance(prompt, str) else generations


def continue_blocks(
    model: BlockTransformer,
    prompt: BlockSequence,
    *,
    positions: int,
    sampling: Sampling | None = None,
    seed: int | None = None,
) -> BlockSequence:
    """Return the prompt and a new block of its last block's type, with that block's input fields.

    Each step's predictions are the next step's inputs of the same names: ids and flags are drawn, floats are kept.
    """
    blocks = [block for block in prompt if len(block)]
    if not blocks or not blocks[-1].spec.is_causal or positions < 1:
        raise UsageError(
            "Only a causal block can be continued. End the prompt with one, and ask for 1 or more positions."
        )
    sampling, generator, stepper = sampling or Sampling(), seeded_generator(seed), model_stepper(model)
    for name in blocks[-1].inputs.keys() - model.config.targets.keys():
        raise ModelError(f"The model does not predict '{name}', which the last block needs as input. Remove the field.")
    for block in blocks:
        _check_inputs(model, block)
        outputs = stepper(fields=_widened(model, block.inputs), block_type=block.spec)
    steps: list[dict[str, torch.Tensor]] = []
    for _ in range(positions):
        if steps:
            outputs = stepper(fields=_widened(model, steps[-1]))
        steps.append({name: outputs[name][_corner(values)] for name, values in blocks[-1].inputs.items()})
        for name, output in steps[-1].items():
            spec = model.config.targets[name]
            if spec.dtype == "int64":
                drawn = sampling.draw(output, generator)
                steps[-1][name] = torch.where(drawn < spec.size, drawn, drawn - class_count(spec))
            elif spec.dtype == "bool":
                steps[-1][name] = sampling.draw(torch.stack([torch.zeros_like(output), output], -1), generator).bool()
    inputs = {name: torch.cat([step[name] for step in steps]).cpu() for name in steps[0]}
    return BlockSequence([*prompt, Block(blocks[-1].spec, inputs, {})])


def _corner(values: torch.Tensor) -> tuple[slice, ...]:
    """Return the place of a time-first field within one that is wider at each position."""
    return slice(None), *map(slice, values.shape[1:])


def _widened(model: BlockTransformer, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the inputs as a batch of one row. A field that is narrower than the model's is padded as in training."""
    row = {}
    for name, values in inputs.items():
        spec = model.config.inputs.get(name)
        wide = values.new_zeros(len(values), *(spec.shape if spec else values.shape[1:]))
        wide[_corner(values)] = values
        # Ids of a narrow type would overflow on their way to a place in the embedding.
        row[name] = wide[None] if wide.is_floating_point() else wide[None].long()
    return row


def _check_inputs(model: BlockTransformer, block: Block) -> None:
    for name in block.inputs.keys() & model.config.inputs.keys():
        values, spec = block.inputs[name], model.config.inputs[name]
        is_outside = spec.dtype == "int64" and (
            values.is_floating_point()
            or not spec.least <= int(values.long().min()) <= int(values.long().max()) < spec.size
        )
        fits = values.ndim == 1 + len(spec.shape) and all(map(operator.le, values.shape[1:], spec.shape))
        if is_outside or not fits:
            ids = f", with ids from {spec.least} to {spec.size - 1}" if spec.dtype == "int64" else ""
            raise ModelError(
                f"The input '{name}' of block '{block.spec.name}' does not fit the model. "
                f"Give {spec.dtype} of shape {['T', *spec.shape]}{ids}."
            )


def _chat_prompts(run: Run, prompts: Sequence[str]) -> tuple[list[list[int]], list[int]]:
    """Return the prompts' ids, and the id that closes an assistant's turn."""
    tokenizer = run.tokenizer
    source = run.asset("chat")["template.jinja"].decode() if "chat" in run.asset_facts else tokenizer.chat_template
    if not source:
        raise UsageError(f"The tokenizer of {run.path} has no chat template. Pass --no-chat.")
    template = ChatTemplate(source, tokenizer.roles)
    questions = [[{"role": "user", "content": tokenizer.markup.protect(prompt)}] for prompt in prompts]
    rendered = [template.render(messages, add_generation_prompt=True) for messages in questions]
    answered = template.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": "\0"}])
    closing = [token.id for _, token in tokenizer.markup.find(answered.partition("\0")[2])]
    return [tokenizer.encode_marked(text).ids.tolist() for text in rendered], closing[:1]


def _following(tokenizer: Tokenizer, prompt: list[int], new: list[int]) -> str:
    """Decoded alone, the first new token could lose its leading space."""
    before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + new)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new)
