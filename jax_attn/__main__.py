import sys

from jax_attn._cli import main

sys.exit(main())
