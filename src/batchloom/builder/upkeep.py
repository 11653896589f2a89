"""Checking a store."""

from batchloom.builder.built import open_built
from batchloom.errors import StoreError
from batchloom.recipe import Recipe, RecipeLike


def verify(recipe: RecipeLike) -> int:
    """Read every stored file of a recipe and return how many there are; raise `StoreError` if any is damaged.

    The inputs are not needed.
    """
    built = open_built(Recipe.load(recipe), check_inputs=False)
    store = built.store
    groups = {store.asset_folder(entry.key): entry.files for entry in built.assets.values()}
    groups |= {store.source_folder(built.keys[name]): source.files() for name, source in built.sources.items()}
    damaged = [name for prefix, files in groups.items() for name in store.folder.damaged(prefix, files, reread=True)]
    if damaged:
        listing = "".join(f"\n  {name}" for name in damaged[:20]) + "\n  ..." * (len(damaged) > 20)
        raise StoreError(
            f"{len(damaged)} file(s) in {store.folder.location} are missing or damaged:{listing}\n"
            f"A build mends them. {built.recipe.build_hint}"
        )
    return sum(map(len, groups.values()))
