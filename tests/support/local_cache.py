"""The token cache without Ray: its tasks run in threads."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from raytrain.artifacts.code import transform_modules
from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.cache.readiness import check_trainable, progress_towards, whole
from raytrain.data.cache.tasks import Tasks
from raytrain.data.cache.token_cache import TokenCache
from raytrain.data.loading.loader import DataLoader
from raytrain.data.loading.plans import needs_to_finish
from raytrain.data.loading.supply import InPlaceSupply
from raytrain.data.tokenizers.store import TokenizerStore
from raytrain.evaluation.reading import item_texts

_THREADS = ThreadPoolExecutor(2)


def cache_of(home, store):
    def recipe(recipe_id):
        return CacheEntrySpec.from_json(store.tokens.recipe(recipe_id))

    return TokenCache(
        home.cache, home.tokenizers, home.base_models, Tasks(_THREADS.submit, 2), recipe, item_texts
    )


class LocalCache:
    def __init__(self, folder, submit=_THREADS.submit):
        self.root, self.recipes = folder / "cache", {}
        self.base_models, self.tokenizers = folder / "models", TokenizerStore(folder / "tokenizers")
        self.cache = TokenCache(
            self.root,
            folder / "tokenizers",
            self.base_models,
            Tasks(submit, 2),
            self.recipes.__getitem__,
            item_texts,
        )
        self.index, self.layout, self.repair = self.cache.index, self.cache.layout, self.cache.verified_path

    def pin(self, spec):
        pinned = self.cache.pin(spec, transform_code=transform_modules(spec))
        self.recipes.update({recipe.id: recipe for recipe in pinned.recipes})
        return pinned

    def wait_for(self, needs):
        self.cache.look_again(needs)
        self.cache.want(needs)
        while not progress_towards(self.cache, needs).ready:
            time.sleep(0.002)
            self.cache.want(needs)

    def build(self, spec, to_the_end=True):
        pinned = self.pin(spec)
        needs = needs_to_finish(pinned.spec, pinned.plan)
        self.wait_for(whole(needs) if to_the_end else needs)
        self.warnings = check_trainable(self.layout, pinned.spec, pinned.plan)
        return pinned

    def stop(self):
        """Returns once no build goes on, as when the cache's process has ended."""
        builds = list(self.cache._builds.values())
        self.cache.want([])
        for build in builds:
            build.join()

    def loader(self, pinned, rank=0, workers=1):
        return DataLoader(
            pinned.spec, pinned.plan, InPlaceSupply(self, self.root, lambda: None), rank, workers
        )

    def batches(self, pinned):
        feed = self.loader(pinned)
        return np.stack([feed.batch(step) for step in range(1, pinned.spec.train.steps + 1)])

    def everything(self, spec):
        """All that the trainer would be given."""
        pinned = self.build(spec)
        validation = [(each.sequences.tolist(), each.text_bytes) for each in self.loader(pinned).validation()]
        return self.batches(pinned).tolist(), validation
