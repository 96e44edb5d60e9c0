"""word2vec, GloVe, fastText, CSV and TSV. Each is parsed once, into a temporary file of arrays."""
