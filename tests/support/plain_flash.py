"""torch's two FlashAttention operators in plain torch, so that `FlashKernel` runs on a CPU."""

import torch


class PlainFlash:
    """Like FlashAttention, its backward pass relies on the log-sum-exp and the result that it is given."""

    @staticmethod
    def _flash_attention_forward(query, key, value, queries, keys, _q, _k, _dropout, causal, _debug, **options):
        scores, _ = _scores(query, key, queries, keys, causal, **options)
        result = torch.einsum("hqk,khd->qhd", scores.softmax(2), _for_each_head(value, query))
        return result.to(query.dtype).contiguous(), scores.logsumexp(2), None, None, None

    @staticmethod
    def _flash_attention_backward(
        grad, query, key, value, result, normalizer, queries, keys, _q, _k, _dropout, causal, _seed, _offset, **options
    ):
        (scores, scale), grad = _scores(query, key, queries, keys, causal, **options), grad.float()
        shares = (scores - normalizer[..., None]).exp()
        pulls = torch.einsum("qhd,khd->hqk", grad, _for_each_head(value, query)) - (grad * result).sum(2).T[..., None]
        query_grad = torch.einsum("hqk,khd->qhd", shares * pulls * scale, _for_each_head(key, query))
        others = (
            torch.einsum("hqk,qhd->khd", left, right).unflatten(1, (key.shape[1], -1)).sum(2)
            for left, right in [(shares * pulls * scale, query.float()), (shares, grad)]
        )
        return [x.to(query.dtype) for x in (query_grad, *others)]


def _for_each_head(x, query):
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], 1)


def _scores(query, key, queries, keys, causal, scale=None, window_size_left=None, window_size_right=None):
    """A sequence's last query stands at its last key."""
    assert causal and not window_size_right
    scale = scale or query.shape[2] ** -0.5
    sequences = torch.repeat_interleave(queries.diff().long())
    places = torch.arange(len(query)) + (keys - queries)[sequences + 1]
    back = places[:, None] - torch.arange(len(key))
    visible = (back >= 0) & (torch.arange(len(key)) >= keys[sequences, None])
    if window_size_left is not None:
        visible &= back <= window_size_left
    scores = torch.einsum("qhd,khd->hqk", query.float(), _for_each_head(key, query)) * scale
    return scores.masked_fill(~visible, -torch.inf), scale
