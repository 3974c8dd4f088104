"""The four tasks of Young et al. (arXiv 2211.02222)."""
