"""Embeddings and reranking: texts in, a vector or a score out for each."""
