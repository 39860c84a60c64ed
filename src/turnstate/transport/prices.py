"""Money, from the price list that `genai-prices` carries. Nothing is fetched."""

from collections.abc import Callable
from contextlib import suppress

from turnstate.protocols.reply import Usage

Price = Callable[[Usage], float | None]
_VENDORS = {"responses": "openai", "chat": "openai", "messages": "anthropic"}
# Its maker's price says nothing about a model that anyone can serve.
_OPEN_WEIGHTS = "gpt-oss"


def find_price(protocol: str, model: str, url: str | None) -> Price | None:
    """Return the list price at a known host. Any other is taken for a proxy to the vendor."""
    if protocol not in _VENDORS:
        return None
    import genai_prices
    from genai_prices.data_snapshot import get_snapshot

    try:
        provider = get_snapshot().find_provider(None, None, url or "").id
    except LookupError:
        if _OPEN_WEIGHTS in model:
            return None
        provider = _VENDORS[protocol]

    def price(usage: Usage) -> float | None:
        counts = {
            "cache_read_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
            "cache_write_1h_tokens": usage.cache_write_1h_tokens,
            "web_searches": usage.web_searches,
        }
        # The second is for counts that contradict each other.
        with suppress(LookupError, ValueError):
            counted = genai_prices.Usage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                **{name: count for name, count in counts.items() if count},
            )
            return float(genai_prices.calc_price(counted, model, provider_id=provider).total_price)
        return None

    return None if price(Usage(1, 1)) is None else price
