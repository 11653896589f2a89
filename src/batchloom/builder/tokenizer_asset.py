"""The recipe's tokenizer as an asset: loaded, then extended with the tokens that its sources need."""

import os
from collections.abc import Mapping, Sequence

from batchloom.builder.assets import AssetPlan, Facts, Workshop
from batchloom.builder.identity import SourceInputs
from batchloom.files import digest_files, digest_json
from batchloom.kinds import kind_named
from batchloom.readers import resolve
from batchloom.recipe import Recipe
from batchloom.tokenizer import Tokenizer
from batchloom.tokenizer.loading import local_files


def plan_tokenizer(recipe: Recipe, earlier: Sequence[AssetPlan]) -> AssetPlan:
    """`earlier` are the assets that the added tokens may depend on."""
    options = recipe.tokenizer
    sources = [(kind_named(source.kind), source) for _, source in sorted(recipe.sources.items())]
    needs = dict.fromkeys(digest_json(need) for kind, source in sources if (need := kind.tokenizer_needs(source)))
    settings = options.model_dump(mode="json", exclude_defaults=True)
    if os.path.isabs(options.path):
        settings["path"] = os.path.basename(options.path.rstrip("/"))
    local = resolve(options.path, recipe.base)
    is_local = options.path != "bytes" and (os.path.exists(local) or options.path.endswith((".json", ".model")))
    name_or_path = local if is_local else options.path

    def made_from(inputs: Mapping[str, SourceInputs]) -> str:
        # A hub name has no files here: the store keeps what the hub gave at the first build.
        return digest_json(
            [digest_files(local_files(local)) if is_local else [], [plan.made_from(inputs) for plan in earlier]]
        )

    def make(workshop: Workshop) -> tuple[dict[str, bytes], Facts]:
        tokenizer = Tokenizer.load(name_or_path)
        for role, token in {"eos_token": options.eos_token, "pad_token": options.pad_token}.items():
            if token is not None:
                tokenizer.add_tokens([token])
                tokenizer.roles[role] = token
        for kind, source in sources:
            if kind.tokenizer_needs(source):
                kind.extend_tokenizer(source, tokenizer, workshop.assets)
        return tokenizer.files(), {"vocab_size": tokenizer.vocab_size, "pad_id": tokenizer.pad_id}

    return AssetPlan(
        digest_json(["tokenizer", settings, list(needs), [plan.label for plan in earlier]]), made_from, make
    )
