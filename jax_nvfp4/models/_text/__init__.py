"""Between text and tokens: tokenizers and chat templates. It knows nothing of how a model runs."""
