import numpy as np

from simdrt.kernels.batch import Heads
from simdrt.transformer import kv_cache
from simdrt.transformer.kv_cache import KVCache, PagePool
from simdrt.vector.structs import F16, address_of


def test_pages_are_distinct_reused_and_keep_few_blocks():
    pool = PagePool(Heads(8, 8, 128, F16, 4096), 16, np.ones(64))  # four pages a block
    caches = [KVCache(pool, 4096) for _ in range(3)]
    for n_pages in range(1, 9):
        for cache in caches:
            cache.reserve(64 * n_pages)
    addresses = {address_of(page) for cache in caches for page in cache._pages}
    assert len(addresses) == 24
    for cache in caches:
        cache.truncate(0)
    assert len({id(page.base) for page in pool._spare}) == kv_cache.MAX_SPARE_BLOCKS
    assert address_of(pool.take(0)) in addresses
