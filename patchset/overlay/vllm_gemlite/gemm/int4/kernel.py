"""The Triton source of the int4 kernel.

It computes the transposed product, so that the weights are the wide operand of the tensor core
and stay in registers. A code that is masked into the low bits of a 16-bit float is a subnormal
number, and one fused multiply-add turns two of them into `(code - zero) * UNIT`.

Each step takes BK inputs. They are cut into SLICES, which go to different warps, and a slice into
runs, which have one scale for each output. Until the end, each block of 16 outputs is in the
tensor core's order: the even ones, then the odd ones.

Triton derives each thread's share from the order of the joins, reshapes and permutes below. An
edit that changes no result can double the instructions: check with benchmarks/gpu/kernel_cost.py.
"""

# Triton reads annotations as its own types, and `constexpr` arguments are in capitals.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

RUNTIME_INTEGERS = [
    *("m", "n", "k_by_8", "n_by_128"),
    *("split_tiles", "parts", "steps"),
    *("has_groups", "has_bias"),
]
"""No compilation may depend on their values: launch.py reuses one for every shape."""


@triton.jit(
    do_not_specialize=RUNTIME_INTEGERS,
    do_not_specialize_on_alignment=["bias_ptr", "counters_ptr"],
)
def int4_matmul(
    x_ptr,
    words_ptr,
    scales_ptr,
    zeros_ptr,
    bias_ptr,
    out_ptr,
    partials_ptr,
    counters_ptr,
    m,
    n,
    k_by_8,
    n_by_128,
    split_tiles,
    parts,
    steps,
    has_groups,
    has_bias,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    WARPS: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    WGMMA: tl.constexpr,
    PDL: tl.constexpr,
):
    """The first `split_tiles` tiles have `parts` programs each, of up to `steps` steps.

    The other tiles have one. The output's rows are N long, rounded up to a multiple of 8.
    Sizes arrive divided, so that Triton knows their alignment without compiling for each.
    """
    T: tl.constexpr = x_ptr.dtype.element_ty
    SLICE: tl.constexpr = BK // SLICES
    RUN: tl.constexpr = min(GROUP, SLICE)
    # bfloat16 has the range to take the scale into the multiply-add, where `8 * scale` is exact.
    FUSED: tl.constexpr = tl.bfloat16 == T and ZEROS == "symmetric" and (BM > 32 or RUN == 32)
    # With few rows, it is cheaper to scale each run's product than each weight.
    SCALE_AFTER: tl.constexpr = min(32, RUN // 2) >= BM and not (FUSED or WGMMA)
    TOP: tl.constexpr = 2.0**101 if FUSED else 2.0**127 if tl.bfloat16 == T else 2.0**15
    UNIT: tl.constexpr = TOP * (2.0**-133 if tl.bfloat16 == T else 2.0**-24)
    SUMS: tl.constexpr = SLICE // RUN if SCALE_AFTER else 1

    k, padded_n = k_by_8 * 8, n_by_128 * 128
    tile, part, first, steps = _find_work(split_tiles, parts, steps, tl.cdiv(k, BK))
    m_tile, n_tile = 0, tile
    if m > BM:  # A division is slow, and the first loads wait for it.
        m_tile, n_tile = _place_in_bands(tile, tl.cdiv(m, BM), tl.cdiv(n, BN))
    rows = m_tile * BM + tl.arange(0, BM)

    words_ptr += n_tile * (BN * 8) + first * (BK // 8) * padded_n
    slabs, in_slab = _word_places(BN, BK, WARPS, SLICES)
    word_ptrs = words_ptr + slabs * (padded_n * 8) + in_slab
    depth = tl.arange(0, BK)[:, None]
    # A tall tile repeats the batch's last row, which takes fewer registers than a mask.
    x_ptrs = x_ptr + tl.minimum(rows, m - 1)[None, :] * k + first * BK + depth
    runs = tl.arange(0, BK // RUN)[:, None] * RUN
    pairs = n_tile * (BN // 2) + tl.arange(0, BN // 2)[None, :]
    # The odd outputs are the upper nibbles, which are left in place.
    lift = tl.where(tl.arange(0, BN) % 16 < 8, TOP, TOP / 16).to(T)[None, :, None]

    if PDL:
        _prefetch(words_ptr, tl.minimum(steps * BK, k - first * BK), padded_n, BN)
        _execute("griddepcontrol.wait; // $0")

    if WGMMA:
        total = tl.zeros([BN, BM], tl.float32)
    else:
        total = tl.zeros([SUMS, SLICES, BN, BM], tl.float32)
    # Without `num_stages` here, Triton loads ahead only what the dot takes, and not the scales.
    for turn in tl.range(steps, num_stages=STAGES):
        step = first + turn
        left = k - step * BK
        in_x = depth < left
        if BM <= 32:
            in_x = in_x & (rows < m)[None, :]
        x = tl.load(x_ptrs, in_x, 0.0)
        # The weights' padding covers a step of up to 128 inputs.
        in_runs = (runs < left) | (BK <= 128)
        in_words = (slabs // (SLICE // 64) * SLICE < left) | (BK <= 128)
        groups = step // max(GROUP // BK, 1) * max(BK // GROUP, 1) + runs // GROUP
        places = groups * (has_groups * n_by_128 * 64) + pairs
        scales = _load_pairs(scales_ptr, places, in_runs, T)

        if ZEROS == "symmetric":
            # Triton keeps only six decimals of a constant that is written in bfloat16.
            offsets = tl.full([1, 1, 1], -8 * UNIT, tl.float32).to(T)
        elif ZEROS == "integer":
            packed = tl.load(zeros_ptr + (places >> 2), in_runs, 0) >> (pairs % 4 * 8)
            zeros = _by_output(packed & 15, packed >> 4 & 15, T)
            offsets = zeros * tl.full([1, 1, 1], -TOP, T)
        else:
            offsets = _load_pairs(zeros_ptr, places, in_runs, T) * tl.full([1, 1, 1], -UNIT, T)
        # Where the layouts of two loads meet, Triton keeps that of the later one.
        codes = _codes(tl.load(word_ptrs, in_words, 0), BN, BK, WARPS, SLICES, RUN, T)

        if FUSED:
            weights = _fma(codes, lift * scales, offsets * scales)
        else:
            weights = _fma(codes, lift, offsets)
            if not SCALE_AFTER:
                factors = scales * tl.full([1, 1, 1], 1 / UNIT, T)
                weights = _fma(weights, factors, tl.zeros([1, 1, 1], T))
        weights = weights.permute(1, 0, 2).reshape(BN, BK)

        if WGMMA:
            total = tl.dot(weights, x, total)
            # Triton leaves the product running into the next step, and ptxas before 13.3 then
            # overwrites the weights that it has yet to read.
            _execute("wgmma.wait_group.sync.aligned 0; // $0")
        elif SCALE_AFTER:
            by_sum = scales.to(tl.float32).reshape(SLICES, SUMS, BN, 1).permute(1, 0, 2, 3)
            total += _dot_by_warp(weights, x, tl.zeros_like(total), WARPS) * by_sum
        else:
            total = _dot_by_warp(weights, x, total, WARPS)
        word_ptrs += padded_n * (BK // 8)
        x_ptrs += BK

    if PDL:
        _execute("griddepcontrol.launch_dependents; // $0")
    if not WGMMA:
        total = tl.sum(total, 0)
    total = total.reshape(SLICES, BN // 16, 2, 8, BM).permute(4, 1, 3, 2, 0)
    total = _add_slices(total.reshape(BM, BN, SLICES))

    if SCALE_AFTER or FUSED:
        total *= 1 / UNIT
    columns, width = n_tile * BN + tl.arange(0, BN), tl.cdiv(n, 8) * 8
    # The first part takes the bias. Added last, it would spill the tallest tile's registers.
    bias = tl.load(bias_ptr + columns, (columns < n) & (has_bias != 0) & (part == 0), 0.0)
    total += bias.to(tl.float32)[None, :]

    is_last = True
    if tile < split_tiles:
        partials_ptr += tile * parts * (BM * BN)
        total, is_last = _add_parts(
            total, partials_ptr, counters_ptr + tile, part, parts, m - m_tile * BM, WARPS, SLICES
        )
    if is_last:
        in_out = (rows < m)[:, None] & (columns < width)[None, :]
        tl.store(out_ptr + rows[:, None] * width + columns[None, :], total.to(T), in_out)


@triton.jit
def _find_work(split_tiles, parts, steps, all_steps):
    """This program's tile, its part of K, that part's first step, and how many steps it has."""
    tile, part = tl.program_id(0), 0
    if tile < split_tiles * parts:
        part = tile // split_tiles
        tile -= part * split_tiles
    else:
        tile -= split_tiles * (parts - 1)
        steps = all_steps
    return tile, part, part * steps, tl.minimum(steps, all_steps - part * steps)


@triton.jit
def _place_in_bands(tile, m_tiles, n_tiles):
    """Tiles are counted down each column of a band, so that neighbours share weights through L2."""
    BAND: tl.constexpr = 8
    top = tile // (BAND * n_tiles) * BAND
    height, in_band = tl.minimum(m_tiles - top, BAND), tile - top * n_tiles
    return top + in_band % height, in_band // height


@triton.jit
def _word_places(BN: tl.constexpr, BK: tl.constexpr, WARPS: tl.constexpr, SLICES: tl.constexpr):
    """The slab of each word of a step, and its place there. A row has 128 for each warp."""
    ACROSS: tl.constexpr = WARPS // SLICES
    BLOCKS: tl.constexpr = BN // 16 // ACROSS
    SLABS: tl.constexpr = BK // SLICES // 64
    row, word = tl.arange(0, SLABS * BLOCKS)[:, None], tl.arange(0, WARPS * 128)[None, :]
    slabs = word // (ACROSS * 128) * SLABS + row // BLOCKS
    return slabs, row % BLOCKS * (ACROSS * 128) + word % (ACROSS * 128)


@triton.jit
def _codes(
    words,
    BN: tl.constexpr,
    BK: tl.constexpr,
    WARPS: tl.constexpr,
    SLICES: tl.constexpr,
    RUN: tl.constexpr,
    T: tl.constexpr,
):
    """Runs by outputs by inputs, as subnormal floats. formats/int4.py names the dimensions."""
    ACROSS: tl.constexpr = WARPS // SLICES
    words = tl.join(words, words >> 8)
    words = tl.join(words & 0x000F000F, words & 0x00F000F0)
    codes = tl.join(_low_half(words, T), _low_half(words >> 16, T))
    # Slab, block, slice, warp, lane group, lane, word and byte, nibble, half.
    codes = codes.reshape(BK // SLICES // 64, BN // 16 // ACROSS, SLICES, ACROSS, 8, 4, 8, 2, 2)
    return codes.permute(1, 3, 7, 4, 2, 0, 6, 5, 8).reshape(BN, BK // RUN, RUN).permute(1, 0, 2)


@triton.jit
def _low_half(words, T: tl.constexpr):
    return words.to(tl.int16).to(T, bitcast=True)


@triton.jit
def _load_pairs(pointer, places, mask, T: tl.constexpr):
    """One word holds both of a thread's outputs. Triton loads ahead nothing that is narrower."""
    words = tl.load(pointer.to(tl.pointer_type(tl.int32)) + places, mask, 0)
    return _by_output(words, words >> 16, T)


@triton.jit
def _by_output(even, odd, T: tl.constexpr):
    """Runs by outputs by 1, from the low halves of two matrices of runs by pairs of outputs."""
    RUNS: tl.constexpr = even.shape[0]
    BN: tl.constexpr = even.shape[1] * 2
    both = tl.join(_low_half(even, T), _low_half(odd, T))
    return both.reshape(RUNS, BN // 16, 8, 2).permute(0, 1, 3, 2).reshape(RUNS, BN, 1)


@triton.jit
def _fma(a, b, c):
    """`a * b + c`, two to an instruction, which the compiler finds for `tl.fma` only at times.

    Declared impure, so that Triton does not move it ahead of the change to the MMA's layout.
    """
    if a.dtype == tl.bfloat16:
        asm: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
    else:
        asm: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;"  # type: ignore[no-redef]
    return tl.inline_asm_elementwise(asm, "=r,r,r,r", [a, b, c], a.dtype, False, 2)


@triton.jit
def _dot_by_warp(weights, x, total, WARPS: tl.constexpr):
    """`total + weights @ x`, with the sums of a slice apart, and the slices too.

    As a batch of products for each warp, it compiles to `mma.sync`. The warps that share a slice
    take its blocks of 16 outputs in turn.
    """
    SUMS: tl.constexpr = total.shape[0]
    SLICES: tl.constexpr = total.shape[1]
    BM: tl.constexpr = total.shape[3]
    ACROSS: tl.constexpr = WARPS // SLICES
    BLOCKS: tl.constexpr = total.shape[2] // 16 // ACROSS
    DEPTH: tl.constexpr = x.shape[0] // SLICES // SUMS
    a = weights.reshape(BLOCKS, ACROSS, 16, SLICES, SUMS, DEPTH).permute(4, 3, 1, 0, 2, 5)
    b = x.reshape(SLICES, SUMS, 1, DEPTH, BM).permute(1, 0, 2, 3, 4)
    c = total.reshape(SUMS, SLICES, BLOCKS, ACROSS, 16, BM).permute(0, 1, 3, 2, 4, 5)
    c = tl.dot(
        a.reshape(SUMS * WARPS, BLOCKS * 16, DEPTH),
        b.broadcast_to(SUMS, SLICES, ACROSS, DEPTH, BM).reshape(SUMS * WARPS, DEPTH, BM),
        c.reshape(SUMS * WARPS, BLOCKS * 16, BM),
    )
    c = c.reshape(SUMS, SLICES, ACROSS, BLOCKS, 16, BM).permute(0, 1, 3, 2, 4, 5)
    return c.reshape(total.shape)


@triton.jit
def _add_slices(total):
    """The sum over the last dimension. `tl.sum` would pass through shared memory many times."""
    BM: tl.constexpr = total.shape[0]
    BN: tl.constexpr = total.shape[1]
    if total.shape[2] == 1:
        added = total.reshape(BM, BN)
    else:
        even, odd = total.reshape(BM, BN, total.shape[2] // 2, 2).split()
        added = _add_slices(even + odd)
    return added


@triton.jit
def _add_parts(
    total, partials_ptr, counter_ptr, part, parts, rows, WARPS: tl.constexpr, SLICES: tl.constexpr
):
    """Publish this part of the sum over K. The last program to do so gets the whole sum.

    It adds the parts in their own order, whichever came first, so every run has the same bits.
    No program waits for another. The last sets the counter back to 0 for the next launch.
    """
    BM: tl.constexpr = total.shape[0]
    BN: tl.constexpr = total.shape[1]
    AT_ONCE: tl.constexpr = (63 + BM) // BM
    places = tl.arange(0, BM * BN)
    if SLICES == 1:
        # The sums are still in the tensor core's layout, and each thread stores those that it has.
        total = total.reshape(BM // 8, 4, 2, BN // 16 // WARPS, WARPS, 8, 2)
        total = total.permute(3, 0, 4, 5, 1, 6, 2)
        in_batch = places // (WARPS * 128) % (BM // 8) * 8 + places // 4 % 4 * 2 < rows
    else:
        in_batch = places // BN < rows
    total = total.reshape(BM * BN)
    tl.store(partials_ptr + part * (BM * BN) + places, total, in_batch)
    tl.debug_barrier()  # One thread counts for all, so all must have stored.
    is_last = tl.atomic_add(counter_ptr, 1, sem="acq_rel", scope="gpu") == parts - 1
    if is_last:
        tl.store(counter_ptr, 0)
        # The first two parts give the same bits in either order, so they need not read their own.
        total = tl.where(part < 2, total, 0.0)
        unread = (part < 2).to(tl.int32)
        for start in range(unread, parts, AT_ONCE):
            for offset in tl.static_range(AT_ONCE):
                other = start + offset
                pointers = partials_ptr + tl.where(other == 1, 1 - part * unread, other) * (BM * BN)
                # ".cg" passes by this SM's own cache, which does not see other SMs' stores.
                wanted = in_batch & (other < parts)
                total += tl.load(pointers + places, wanted, 0.0, cache_modifier=".cg")
    if SLICES == 1:
        total = total.reshape(BN // 16 // WARPS, BM // 8, WARPS, 8, 4, 2, 2)
        total = total.permute(1, 4, 6, 0, 2, 3, 5)
    return total.reshape(BM, BN), is_last


@triton.jit
def _execute(ASM: tl.constexpr):
    """A line of PTX with no result. Triton's own `gdc_wait` cannot be interpreted."""
    tl.inline_asm_elementwise(ASM, "=r", [], tl.int32, False, 1)


@triton.jit
def _prefetch(words_ptr, inputs, padded_n, BN: tl.constexpr):
    """Bring the first 32 KB of weights into L2 while the kernel before this one finishes."""
    lines = tl.arange(0, 256)
    slabs = tl.minimum(lines // (BN // 4), (inputs - 1) // 64)
    pointers = words_ptr + slabs * (padded_n * 8) + lines % (BN // 4) * 32
    asm: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(asm, "=r,l", [pointers], tl.int32, False, 1)
