"""The pages of a model's KV cache."""

PAGE_SIZE = 64  # tokens
NO_WINDOW = 0  # layers share a page table if they have the same window, and this is that of those that have none


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
