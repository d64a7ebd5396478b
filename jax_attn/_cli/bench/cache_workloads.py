"""The rows that decoding.py times."""

from jax_attn._cli.bench.decoding import Decoding

_UNIFORM = Decoding("decode-32x8k", 32, 8192)
_TENTH = (8192 // 10,) * 2

GPU_DECODING = (
    _UNIFORM,
    _UNIFORM.variant("paged", given_as="pages"),
    _UNIFORM.variant("mask", given_as="mask"),
    _UNIFORM.variant("tenth", live=_TENTH),
    _UNIFORM.variant("tenth-mask", live=_TENTH, given_as="mask"),
    _UNIFORM.variant("4-tokens", queries=4),
    _UNIFORM.variant("16-tokens", queries=16),
    *(
        workload
        for base in (
            Decoding("decode-1x128k", 1, 131072),
            Decoding("decode-ragged", 64, 8192, live=(16, 8192)),
        )
        for workload in (base, base.variant("paged", given_as="pages"))
    ),
    Decoding("decode-1x1k", 1, 1024),
    Decoding("decode-1x8k", 1, 8192),
)
CPU_DECODING = (Decoding("cpu-decode-2x4k", 2, 4096, dtype="float32"),)

_PREFILL = Decoding("prefill-2k-on-8k", 4, 8192, queries=2048, given_as="pages")
_CHUNKS = Decoding("prefill-256-on-8k", 8, 8192, queries=256, given_as="pages")
_LARGE_GROUPS = Decoding("decode-64to4", 64, 8192, heads=64, key_heads=4, given_as="pages")
_FEW = Decoding("decode-8x8k", 8, 8192, given_as="pages")
_PROMPTS = ((1024, 6000), (512, 512))

GPU_SERVING = (
    *(
        workload
        for base in (_PREFILL, _CHUNKS, _LARGE_GROUPS)
        for workload in (
            base,
            base.variant("contiguous", given_as="lengths"),
            *(base.variant(format, format=format) for format in ("fp8", "int8", "nvfp4")),
            base.variant("reproducible", reproducible=True),
            base.variant("pages-of-1", page_size=1),
        )
    ),
    Decoding("mixed-step", 64, 8192, live=(16, 8192), prompts=_PROMPTS, given_as="ragged"),
    *(
        workload
        for tokens in (8, 16, 32)
        for base in [Decoding(f"verify-{tokens}", 32, 8192, queries=tokens, given_as="pages")]
        for workload in (base, base.variant("contiguous", given_as="lengths"))
    ),
    _FEW,
    _FEW.variant("ragged", given_as="ragged"),
    _FEW.variant("reproducible", reproducible=True),
    _FEW.variant("contiguous-reproducible", given_as="lengths", reproducible=True),
)
