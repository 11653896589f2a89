"""Turning a tokenizer.json into one for plain text, which adds no markers and cannot produce a control token."""

from batchloom.tokenizer.backend import AddedToken
from batchloom.tokenizer.pipeline import Definition


def plain_definition(definition: Definition) -> Definition:
    """Return a changed copy. Added tokens marked special in it must not be matched; the others are white space."""
    added = definition["added_tokens"]
    model = dict(definition["model"])
    if model.get("dropout"):
        model["dropout"] = None
    # Switching added tokens off is not enough: T5's "</s>", for one, is also a piece that the model itself can match.
    # Such a piece gets a name that no text reaches. A single character has no other spelling, and so keeps its own.
    pieces = model["vocab"] if isinstance(model["vocab"], dict) else dict(model["vocab"])
    hidden = {
        token["content"]: f"\0control token {token['id']}\0"
        for token in added
        if token["special"] and len(token["content"]) > 1 and token["content"] in pieces
    }
    if isinstance(model["vocab"], dict):
        model["vocab"] = dict(pieces)
        for content, name in hidden.items():
            model["vocab"][name] = model["vocab"].pop(content)
    else:
        model["vocab"] = [(hidden.get(piece, piece), score) for piece, score in model["vocab"]]
    if hidden and "merges" in model:
        skip = len(model["continuing_subword_prefix"] or "")
        model["merges"] = [
            pair
            for pair in model["merges"]
            if pair[0] not in hidden and pair[1] not in hidden and pair[0] + pair[1][skip:] not in hidden
        ]
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]

    # The library numbers added tokens by their order, so those before the last that is matched have to stay.
    controls = [AddedToken(token["id"], token["content"], token["special"]).is_control for token in added]
    kept = max((place + 1 for place, is_control in enumerate(controls) if not is_control), default=0)
    added = [
        token | {"special": is_control, "content": hidden.get(token["content"], token["content"])}
        for token, is_control in zip(added[:kept], controls, strict=False)
    ]
    return definition | {"model": model, "added_tokens": added, "post_processor": None}
