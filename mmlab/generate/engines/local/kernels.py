# mypy: ignore-errors
"""Triton kernels for the captured decode step. Each replaces five to ten torch operations."""

import torch
import triton
import triton.language as tl


@triton.jit
def _attend_to(keys, values, first, last, query, best, total, mixed, scale, TILE: tl.constexpr):
    """Fold the tokens from `first` to `last` into an online softmax."""
    width: tl.constexpr = query.shape[1]
    for start in range(first, last, TILE):
        index = start + tl.arange(0, TILE)
        offsets = index[:, None] * width + tl.arange(0, width)[None, :]
        key = tl.load(keys + offsets, index[:, None] < last, 0.0)
        value = tl.load(values + offsets, index[:, None] < last, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(index[None, :] < last, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        total = total * rescale + tl.sum(weights, 1)
        added = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        mixed = mixed * rescale[:, None] + added
        best = new_best
    return best, total, mixed


@triton.jit(do_not_specialize=["window", "prompt_room", "answer_room"])
def _attention(
    queries, keys, values, prompt_keys, prompt_values, answer_keys, answer_values, out,
    positions, prompt_lengths, prompt_slots, answer_slots,
    scale, window, prompt_room, answer_room,
    CHUNKED: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    slot = (row * heads + head).to(tl.int64)
    position = tl.load(positions + row).to(tl.int32)
    prompt = tl.load(prompt_lengths + row).to(tl.int32)
    prompt_slot, answer_slot = tl.load(prompt_slots + row), tl.load(answer_slots + row)
    in_use = answer_slot >= 0  # the other rows only pad the batch, and stand at position 0
    step = position - prompt
    first = position - position % window if CHUNKED else tl.maximum(position - window + 1, 0)

    dims, lanes = tl.arange(0, WIDTH), tl.arange(0, LANES)[:, None]
    offsets = (slot * GROUP + lanes) * WIDTH + dims[None, :]
    query = tl.load(queries + offsets, lanes < GROUP, 0.0)
    key, value = tl.load(keys + slot * WIDTH + dims), tl.load(values + slot * WIDTH + dims)
    own = (tl.maximum(answer_slot, 0) * heads + head) * answer_room * WIDTH
    tl.store(answer_keys + own + step * WIDTH + dims, key, in_use)
    tl.store(answer_values + own + step * WIDTH + dims, value, in_use)

    best = tl.sum(query.to(tl.float32) * key.to(tl.float32)[None, :], 1) * scale
    total = tl.full([LANES], 1.0, tl.float32)
    mixed = tl.zeros([LANES, WIDTH], tl.float32) + value.to(tl.float32)[None, :]
    shared = ((prompt_slot * heads + head + 1) * prompt_room - prompt) * WIDTH
    best, total, mixed = _attend_to(
        prompt_keys + shared, prompt_values + shared, first, prompt,
        query, best, total, mixed, scale, TILE,
    )  # fmt: skip
    best, total, mixed = _attend_to(
        answer_keys + own, answer_values + own, tl.maximum(first - prompt, 0), step,
        query, best, total, mixed, scale, TILE,
    )  # fmt: skip
    tl.store(out + offsets, mixed / total[:, None], lanes < GROUP)


def attend(places, layer, query, keys, values, scale):
    """Store a token's keys and values, and attend. `places` holds tensors on the device."""
    rows, heads, _, width = keys.shape
    group = query.shape[1] // heads
    out = values.new_empty(rows, 1, heads * group, width)
    # Hopper has more shared memory. Triton's interpreter runs on the CPU.
    is_hopper = keys.is_cuda and torch.cuda.get_device_capability(keys.device) == (9, 0)
    tile = (32768 if is_hopper else 8192) // (width * values.element_size())
    _attention[rows, heads](
        query.to(values.dtype).contiguous(), keys.to(values.dtype).contiguous(),
        values.contiguous(), *layer.prompts, *layer.answers, out,
        places.positions, places.prompt_lengths, places.prompt_slots, places.answer_slots,
        scale, layer.window, layer.prompts.shape[3], layer.answers.shape[3],
        layer.chunked, group, max(16, triton.next_power_of_2(group)), width,
        min(max(tile, 16), 64), num_stages=3 if is_hopper else 2,
    )  # fmt: skip
    return out


@triton.jit
def _norm(values, weights, out, epsilon, width, ADDS_ONE: tl.constexpr, SIZE: tl.constexpr):
    dims = tl.arange(0, SIZE)
    offsets = tl.program_id(0) * width + dims
    row = tl.load(values + offsets, dims < width, 0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, 0) / width + epsilon)
    if weights is not None:
        weight = tl.load(weights + dims, dims < width).to(tl.float32)
        # Gemma rounds after multiplying by the weight, and Llama before.
        row = row * (1 + weight) if ADDS_ONE else row.to(out.dtype.element_ty) * weight
    tl.store(out + offsets, row, dims < width)


def rms_norm(weights, epsilon, adds_one, values):
    values = values.contiguous()
    out, width = torch.empty_like(values), values.shape[-1]
    size = triton.next_power_of_2(width)
    _norm[(values.numel() // width,)](
        values, weights, out, epsilon, width, adds_one, size, num_warps=min(max(size // 256, 1), 16)
    )
    return out


@triton.jit
def _rotate_head(values, out, head, cos, sin, WIDTH: tl.constexpr):
    dims = tl.arange(0, WIDTH)
    own = tl.load(values + head * WIDTH + dims).to(tl.float32)
    other = tl.load(values + head * WIDTH + (dims + WIDTH // 2) % WIDTH).to(tl.float32)
    other = tl.where(dims < WIDTH // 2, -other, other)
    tl.store(out + head * WIDTH + dims, own * cos + other * sin)


@triton.jit
def _rotate(queries, keys, cosines, sines, new_queries, new_keys, heads, WIDTH: tl.constexpr):
    row, head, all_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    cos = tl.load(cosines + row * WIDTH + tl.arange(0, WIDTH)).to(tl.float32)
    sin = tl.load(sines + row * WIDTH + tl.arange(0, WIDTH)).to(tl.float32)
    if head < heads:
        _rotate_head(queries, new_queries, row * heads + head, cos, sin, WIDTH)
    else:
        _rotate_head(keys, new_keys, row * (all_heads - heads) + head - heads, cos, sin, WIDTH)


def rotate(query, keys, cos, sin):
    """Do what transformers' apply_rotary_pos_emb does, for one token per row."""
    query, keys = query.contiguous(), keys.contiguous()
    rows, heads, _, width = query.shape
    out = torch.empty_like(query), torch.empty_like(keys)
    _rotate[rows, heads + keys.shape[1]](
        query, keys, cos.contiguous(), sin.contiguous(), *out, heads, width, num_warps=1
    )
    return out
