"""Moves a contiguous case into a paged cache, in which all that is not needed is dirty."""

import dataclasses

import jax
import numpy as np

import jax_attn
from tests.cases import Case

INT32 = np.iinfo(np.int32)


@dataclasses.dataclass(frozen=True)
class PagedCase:
    case: Case  # the same call on a contiguous cache
    arguments: tuple
    options: dict

    @classmethod
    def draw(cls, lengths, page_size=16, queries=1, *sizes, seed=0, **options):
        lengths = np.array(lengths, np.int32)
        batch, per_entry = len(lengths), int(lengths.max()) // page_size + 2
        live_queries = options.get("query_seq_lengths", queries)
        case = Case.draw(
            *(batch, queries, per_entry * page_size, *(sizes or (4, 2))),
            **{"is_causal": True, "query_offset": lengths - live_queries, "seed": seed},
            **options | {"key_value_seq_lengths": lengths},
        )
        options.pop("dtype", None)

        random = np.random.default_rng(seed)
        is_seen = case.rules.visible.any((1, 2)).reshape(batch, per_entry, page_size)
        order = random.permutation(batch * per_entry)
        pools = [
            np.where(is_seen.reshape(batch, -1, 1, 1), x, np.nan)
            .astype(x.dtype)
            .reshape(-1, page_size, *x.shape[2:])[order.argsort()]
            for x in (case.key, case.value)
        ]
        garbage = random.choice([INT32.min, -1, 0, batch * per_entry, INT32.max], is_seen.shape[:2])
        table = np.where(is_seen.any(2), order.reshape(batch, per_entry), garbage).astype(np.int32)
        return cls(case, (case.query, *pools, table, lengths), options)

    def run(self, implementation="fused"):
        def attend(*arguments):
            return jax_attn.paged_attention(
                *arguments, **self.options, implementation=implementation, return_lse=True
            )

        return jax.device_get(jax.jit(attend)(*self.arguments))
