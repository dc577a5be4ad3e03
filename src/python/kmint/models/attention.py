"""Attention for the batches of `transformers`: padded on either side, packed, or continuing from a cache.

A token's bits depend on its keys' places in their sequence, so padding is taken out and never just masked.
Whole sequences go to `varlen_attention`. A cache goes to `paged_attention`, with one key in each page.
"""

from typing import Any

import torch
from torch import Tensor

from .._paged_attention import paged_attention, varlen_attention


class BatchLayout:
    """Where a batch's sequences lie. The model passes it to each layer in place of an attention mask."""

    ndim = 4  # as for a mask that is ready, so that transformers passes it on unchanged

    def __init__(self, is_token: Tensor, past: int, first_cached: int, window: int | None) -> None:
        """`is_token` is `[batch, past + new]`, and false for padding. The cache starts at `first_cached`."""
        self.is_token, self.past, self.first_cached, self.window = is_token, past, first_cached, window
        self.is_new = is_token[:, past:]
        self._rows = None if self.is_new.all() else self.is_new.flatten().nonzero().squeeze(1)
        self._sequences: tuple[Tensor, int] | None = None
        self._pages: tuple[Tensor, Tensor, Tensor] | None = None

    def without_padding(self, x: Tensor) -> Tensor:
        """From `[batch, new, ...]` to `[tokens, ...]`."""
        return x.flatten(0, 1) if self._rows is None else x.flatten(0, 1).index_select(0, self._rows)

    def with_padding(self, x: Tensor) -> Tensor:
        """The reverse, with zeros for the padding."""
        if self._rows is not None:
            x = x.new_zeros((self.is_new.numel(), *x.shape[1:])).index_copy(0, self._rows, x)
        return x.view(*self.is_new.shape, *x.shape[1:])

    def sequences(self, positions: Tensor | None) -> tuple[Tensor, int]:
        """The sequences' starts and the longest's length. One starts where the position does not rise."""
        if self._sequences is None:
            begins = self.without_padding(self.is_new.cumsum(1) == 1)
            if positions is not None:
                begins[1:] |= self.without_padding(positions.expand(self.is_new.shape)).diff() <= 0
            starts = torch.cat([begins, begins.new_ones(1)]).nonzero().squeeze(1).int()
            self._sequences = starts, int(starts.diff(prepend=starts[:1]).max())
        return self._sequences

    def pages(self, entry_pages: int) -> tuple[Tensor, Tensor, Tensor]:
        """The page table, the queries' starts and the lengths, if each batch entry has so many pages."""
        if self._pages is None:
            lengths, queries = self.is_token.sum(1), self.is_new.sum(1)
            places = self.is_token.logical_not().argsort(dim=1, stable=True) - self.first_cached
            if self.window and self.first_cached:
                oldest = (lengths - queries - self.window + 1).clamp(min=0).unsqueeze(1)
                if ((places.gather(1, oldest).squeeze(1) < 0) & (queries > 0)).any():
                    raise ValueError(
                        "patch_model: padding has pushed keys out of the window's cache; pad on the left"
                    )
            # Keys that the cache has dropped are outside the window, so any page will do for them.
            table = (
                places.clamp(min=0)
                + torch.arange(len(places), device=places.device).unsqueeze(1) * entry_pages
            )
            self._pages = table.int(), torch.nn.functional.pad(queries.cumsum(0), (1, 0)).int(), lengths.int()
        return self._pages


def batch_layout(
    batch_size: int,
    q_length: int,
    q_offset: Tensor | int,
    kv_offset: int,
    attention_mask: Tensor | BatchLayout | None,
    device: torch.device,
    local_size: int | None = None,
    **_: Any,
) -> BatchLayout:
    """What `transformers` calls to make an attention mask."""
    if isinstance(attention_mask, BatchLayout):  # `generate` made it already
        return attention_mask
    past = int(q_offset)
    shape = batch_size, past + q_length
    if attention_mask is None:
        attention_mask = torch.ones(shape, dtype=torch.bool, device=device)
    if attention_mask.dim() != 2 or len(attention_mask) != batch_size or attention_mask.shape[1] < shape[1]:
        raise ValueError(
            f"patch_model: attention_mask is {list(attention_mask.shape)}; it must be {list(shape)}"
        )
    return BatchLayout(attention_mask[:, : shape[1]], past, int(kv_offset), local_size)


def with_positions(model: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Runs before the model. Missing positions count from each prompt's first token, as in an engine."""
    given = dict(zip(("input_ids", "attention_mask", "position_ids"), args, strict=False)) | keywords
    mask, tokens = given.get("attention_mask"), given.get("input_ids")
    tokens = given.get("inputs_embeds") if tokens is None else tokens
    if len(args) > 2 or given.get("position_ids") is not None or tokens is None:
        return None
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return None
    positions = (mask.to(tokens.device).bool().cumsum(1) - 1).clamp(min=0)
    return args, keywords | {"position_ids": positions[:, -tokens.shape[1] :]}


def _as_pages(cache: Tensor) -> Tensor:
    """`[batch, heads, keys, width]` as `[pages, 1, heads, width]`, in the same memory.

    Key `i` of batch entry `b` is page `b * heads * keys + i`.
    """
    batch, heads, keys, width = cache.shape
    pages = (batch - 1) * heads * keys + keys
    return cache.contiguous().as_strided((pages, 1, heads, width), (width, width, keys * width, 1))


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """As `transformers` wants it: from `[batch, heads, tokens, width]` to `[batch, tokens, heads, width]`."""
    if not isinstance(attention_mask, BatchLayout):
        raise NotImplementedError(
            "patch_model: the attention mask is a custom one, or attn_implementation was changed; "
            "give a mask of [batch, tokens] for padding, and position_ids for packing"
        )
    if dropout:
        raise NotImplementedError(
            f"patch_model: attention_dropout is {dropout}; it must be 0, as in an engine"
        )
    layout, new = attention_mask, query.shape[2]
    queries = layout.without_padding(query.transpose(1, 2))
    options: dict[str, Any] = {"scale": scaling, "window": layout.window, "sinks": s_aux}
    if layout.past:
        pages = layout.pages(key.shape[1] * key.shape[2])
        result = paged_attention(
            queries, _as_pages(key), _as_pages(value), *pages, max_queries=new, **options
        )
    else:
        starts, longest = layout.sequences(position_ids)
        # A static cache returns all its slots.
        keys, values = (layout.without_padding(x[:, :, :new].transpose(1, 2)) for x in (key, value))
        result = varlen_attention(queries, keys, values, starts, max_length=longest, **options)
    return layout.with_padding(result), None
