"""`for_model`: a transformers model computes for each sample of a batch what it would for that sample alone."""

import pytest
import torch
import transformers
from support import SMOLLM2, built_recipe, token_source, write_recipe

from batchloom import BatchloomError, Loader, Recipe, check_isolation

SMALL = {
    "vocab_size": 259,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
ROTARY = SMALL | {"intermediate_size": 32, "num_key_value_heads": 2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**ROTARY),
    "gpt2": lambda: transformers.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0),
    "mistral": lambda: transformers.MistralConfig(**ROTARY, sliding_window=4),
    "qwen3.5": lambda: transformers.Qwen3_5TextConfig(
        **ROTARY,
        head_dim=16,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    ),
    "bloom": lambda: transformers.BloomConfig(**SMALL),
}
LAYOUTS = {
    "packed": {"layout": "packed", "rows": 3, "length": 32},
    "bucketed": {"layout": "bucketed", "max_tokens": 128},
    "padded": {"layout": "padded", "rows": 8},
}


def tiny(name, attention="eager"):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), attn_implementation=attention).eval()


@pytest.fixture(scope="module")
def loader_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    sources = {"a": token_source(folder, "a", [1, 2, 7, 9, 12, 15])[0]}
    built_recipe(folder, sources=sources)
    return lambda layout, **ranks: Loader(
        Recipe.load({"sources": sources, "batch": LAYOUTS[layout]}, base=folder), **ranks
    )


@torch.no_grad()
def assert_as_if_alone(model, batch, tolerance):
    output, total = model(**batch.for_model(model)), 0
    for sample in batch.samples:
        place = sample.row, slice(sample.column, sample.column + sample.length)
        alone = model(input_ids=batch.input_ids[place][None]).logits[0]
        assert (output.logits[place] - alone).abs().max() < tolerance
        total += torch.nn.functional.cross_entropy(alone[:-1], batch.labels[place][1:], reduction="sum")
    assert output.loss.item() == pytest.approx(total.item() / batch.num_targets, rel=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral"])
def test_a_row_computes_what_its_samples_would_alone(loader_for, name, attention, layout):
    model = tiny(name, attention)
    assert_as_if_alone(model, next(iter(loader_for(layout))), 1e-4)
    assert check_isolation(model) < 1e-4


@pytest.mark.parametrize(
    ("name", "cause"), [("qwen3.5", "recurrent layers"), ("bloom", "does not keep packed samples apart")]
)
def test_a_model_that_leaks_is_measured_refused_and_fine_when_bucketed(loader_for, name, cause):
    model = tiny(name)
    assert check_isolation(model) > 0.01
    with pytest.raises(BatchloomError, match=f"{cause}.*bucketed"):
        next(iter(loader_for("packed"))).for_model(model)
    assert_as_if_alone(model, next(iter(loader_for("bucketed"))), 1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral"])
def test_a_filler_gives_zero_loss_and_a_gradient_for_every_parameter(loader_for, name, layout):
    [filler], model = loader_for(layout, rank=3, world_size=4), tiny(name, "sdpa").train()
    loss = model(**filler.for_model(model)).loss
    loss.backward()
    assert (filler.index, loss.item()) == (None, 0)
    assert all(weight.grad is not None and not weight.grad.any() for weight in model.parameters())


def test_the_trial_leaves_training_undisturbed(loader_for):
    model, batch = tiny("gpt2").train(), next(iter(loader_for("packed")))
    random_state = torch.get_rng_state()
    batch.for_model(model.to(torch.bfloat16))
    assert all(module.training for module in model.modules()) and torch.equal(torch.get_rng_state(), random_state)


def test_a_wrapped_model_is_recognised(loader_for):
    model, batch = tiny("llama"), next(iter(loader_for("packed")))
    wrapped = torch.nn.DataParallel(model)
    assert wrapped(**batch.for_model(wrapped)).loss == model(**batch.for_model(model)).loss


def test_an_embedding_too_small_for_the_tokenizer_is_refused(loader_for):
    model = tiny("llama")
    model.resize_token_embeddings(256)
    with pytest.raises(BatchloomError, match=r"256 rows.*resize_token_embeddings\(259\)"):
        next(iter(loader_for("padded"))).for_model(model)


def test_real_text_and_chats_feed_smollm2(tmp_path, shared_data, cli):
    sources = {
        "text": {"kind": "text", "path": shared_data / "text" / "*.jsonl.gz", "weight": 0.7, "validation": 0.01},
        "chat": {"kind": "chat", "path": shared_data / "chat" / "*.jsonl", "weight": 0.3},
    }
    recipe = write_recipe(tmp_path, tokenizer=SMOLLM2, sources=sources, batch={"rows": 1, "length": 384})
    assert cli("build", recipe)[0] == 0
    loader = Loader(recipe)
    assert len(loader.lengths("chat")) == 3_529
    batch = next(batch for batch in loader if len({sample.source for sample in batch.samples}) == 2)
    assert_as_if_alone(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32), batch, 1e-3)
