"""The benchmark: its workloads, its contestants, and how they are judged and timed."""
