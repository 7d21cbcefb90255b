"""The Triton source of the int4 kernel.

It computes the transposed product, so that the weights are the wide operand of the tensor core
and stay in registers. A code that is masked into the low bits of a 16-bit float is a subnormal
number, and one fused multiply-add turns two of them into `(code - zero) * UNIT`.

Triton derives each thread's share from the order of the joins, reshapes and permutes below. An
edit that changes no result can double the instructions: check with benchmarks/gpu/kernel_cost.py.
"""

# Triton reads annotations as its own types, and `constexpr` arguments are in capitals.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl


@triton.jit(
    do_not_specialize=["m", "k_by_8", "n_by_128", "steps", "group_stride", "has_bias"],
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
    steps,
    group_stride,
    has_bias,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    WGMMA: tl.constexpr,
    PDL: tl.constexpr,
):
    """The grid is tiles of N, parts of K, and tiles of M. Each part has up to `steps` steps.

    Sizes arrive divided, so that Triton knows their alignment without compiling for each.
    """
    T: tl.constexpr = x_ptr.dtype.element_ty
    TOP: tl.constexpr = 2.0**127 if tl.bfloat16 == T else 2.0**15
    UNIT: tl.constexpr = 2.0**-6 if tl.bfloat16 == T else 2.0**-9
    GROUPS: tl.constexpr = (BK + GROUP - 1) // GROUP
    STEPS_PER_GROUP: tl.constexpr = (GROUP + BK - 1) // BK
    # With few rows, it is cheaper to scale each step's product than each weight.
    SCALE_AFTER: tl.constexpr = GROUPS == 1 and BM <= 32

    k, padded_n = k_by_8 * 8, n_by_128 * 128
    first = tl.program_id(1) * steps
    steps = tl.minimum(steps, tl.cdiv(k, BK) - first)
    columns = tl.program_id(0) * BN + tl.arange(0, BN)
    rows = tl.program_id(2) * BM + tl.arange(0, BM)

    in_slab = tl.program_id(0) * (BN * 8) + tl.arange(0, BN * 8)
    slabs = first * (BK // 64) + tl.arange(0, BK // 64)
    word_ptrs = words_ptr + (slabs * (padded_n * 8))[:, None] + in_slab[None, :]
    depth = tl.arange(0, BK)[:, None]
    # A tall tile repeats the batch's last row, which takes fewer registers than a mask.
    x_ptrs = x_ptr + tl.minimum(rows, m - 1)[None, :] * k + first * BK + depth
    # Rows 8 to 15 of each block are the upper nibbles, which are left in place.
    lift = tl.where(columns % 16 < 8, TOP, TOP / 16).to(T)[:, None]

    if PDL:
        _prefetch(words_ptr, first, steps, padded_n, BN, BK)
        _execute("griddepcontrol.wait; // $0")

    total = tl.zeros([BN, BM], tl.float32)
    # Without `num_stages` here, Triton loads ahead only what the dot takes, and not the scales.
    for turn in tl.range(steps, num_stages=STAGES):
        step = first + turn
        in_x = depth < k - step * BK
        if BM <= 32:
            in_x = in_x & (rows < m)[None, :]
        x = tl.load(x_ptrs, in_x, 0.0)
        groups = (step // STEPS_PER_GROUP * GROUPS + tl.arange(0, GROUPS)) * group_stride
        scales = _load_halves(scales_ptr, groups, columns, T)

        if ZEROS == "symmetric":
            offsets = tl.full([BN, GROUPS], -8 * UNIT, T)
        elif ZEROS == "integer":
            packed = tl.load(zeros_ptr + (groups >> 3)[None, :] + (columns // 8)[:, None])
            zeros = _low_half(packed >> (columns % 8 * 4)[:, None] & 15, T)
            offsets = zeros * tl.full([1, 1], -TOP, T)
        else:
            offsets = _load_halves(zeros_ptr, groups, columns, T) * tl.full([1, 1], -UNIT, T)
        # Where the layouts of two loads meet, Triton keeps that of the later one.
        codes = _codes(tl.load(word_ptrs, eviction_policy="evict_first"), BN, BK, T)
        weights = _fma(codes, lift, _spread(offsets, BN, BK))

        if SCALE_AFTER:
            product = _dot(weights, x, tl.zeros([BN, BM], tl.float32), WARPS, WGMMA)
            total += product * scales.to(tl.float32)
        else:
            factors = _spread(scales * tl.full([1, 1], 1 / UNIT, T), BN, BK)
            total = _dot(_fma(weights, factors, tl.zeros([1, 1], T)), x, total, WARPS, WGMMA)
        if WGMMA:
            # Triton leaves the product running into the next step, and ptxas before 13.3 then
            # overwrites the weights that it has yet to read.
            _execute("wgmma.wait_group.sync.aligned 0; // $0")
        word_ptrs += padded_n * (BK // 8)
        x_ptrs += BK

    if PDL:
        _execute("griddepcontrol.launch_dependents; // $0")
    if SCALE_AFTER:
        total *= 1 / UNIT

    is_last = True
    if tl.num_programs(1) > 1:
        total, is_last = _add_parts(total, partials_ptr, counters_ptr, rows, columns, m, padded_n)
    if is_last:
        bias = tl.load(bias_ptr + columns, (columns < n) & (has_bias != 0), 0.0)
        total += bias.to(tl.float32)[:, None]
        in_out = (columns < n)[:, None] & (rows < m)[None, :]
        tl.store(out_ptr + rows[None, :] * n + columns[:, None], total.to(T), in_out)


@triton.jit
def _codes(words, BN: tl.constexpr, BK: tl.constexpr, T: tl.constexpr):
    """Outputs by inputs, as subnormal floats. formats/int4.py names the dimensions."""
    words = tl.join(words, words >> 8)
    words = tl.join(words & 0x000F000F, words & 0x00F000F0)
    codes = tl.join(_low_half(words, T), _low_half(words >> 16, T))
    # Slab, block, lane group, lane, word, byte, nibble, half.
    codes = codes.reshape(BK // 64, BN // 16, 8, 4, 4, 2, 2, 2)
    return codes.permute(1, 6, 2, 0, 4, 5, 3, 7).reshape(BN, BK)


@triton.jit
def _low_half(words, T: tl.constexpr):
    return words.to(tl.int16).to(T, bitcast=True)


@triton.jit
def _load_halves(pointer, groups, columns, T: tl.constexpr):
    """Outputs by groups. Triton loads ahead only what is at least 32 bits wide."""
    pairs = pointer.to(tl.pointer_type(tl.int32))
    words = tl.load(pairs + (groups >> 1)[None, :] + (columns // 2)[:, None])
    return _low_half(words >> (columns % 2 * 16)[:, None], T)


@triton.jit
def _spread(values, BN: tl.constexpr, BK: tl.constexpr):
    """From one value for each group to one for each input."""
    GROUPS: tl.constexpr = values.shape[1]
    if GROUPS == 1:
        spread = values.broadcast_to(BN, BK)
    else:
        spread = values[:, :, None].broadcast_to(BN, GROUPS, BK // GROUPS).reshape(BN, BK)
    return spread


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
def _dot(weights, x, total, WARPS: tl.constexpr, WGMMA: tl.constexpr):
    """`total + weights @ x`. As a batch of one product for each warp, it compiles to `mma.sync`."""
    if WGMMA:
        total = tl.dot(weights, x, total)
    else:
        BN: tl.constexpr = total.shape[0]
        BM: tl.constexpr = total.shape[1]
        each_x = x[None, :, :].broadcast_to(WARPS, x.shape[0], BM)
        each = tl.dot(_by_warp(weights, WARPS), each_x, _by_warp(total, WARPS))
        total = each.reshape(WARPS, BN // 16 // WARPS, 16, BM).permute(1, 0, 2, 3).reshape(BN, BM)
    return total


@triton.jit
def _by_warp(matrix, WARPS: tl.constexpr):
    """Deal the blocks of 16 outputs to the warps in turn."""
    BN: tl.constexpr = matrix.shape[0]
    WIDTH: tl.constexpr = matrix.shape[1]
    dealt = matrix.reshape(BN // 16 // WARPS, WARPS, 16, WIDTH).permute(1, 0, 2, 3)
    return dealt.reshape(WARPS, BN // WARPS, WIDTH)


@triton.jit
def _add_parts(total, partials_ptr, counters_ptr, rows, columns, m, padded_n):
    """Publish this part of the sum over K. The last program to do so gets the whole sum.

    It adds the parts in their own order, whichever came first, so every run has the same bits.
    No program waits for another. The last sets the counter back to 0 for the next launch.
    """
    AT_ONCE: tl.constexpr = (63 + total.shape[1]) // total.shape[1]
    parts, in_batch = tl.num_programs(1), (rows < m)[None, :]
    pointers = partials_ptr + rows[None, :] * padded_n + columns[:, None]
    tl.store(pointers + tl.program_id(1) * m * padded_n, total, in_batch)
    tl.debug_barrier()  # One thread counts for all, so all must have stored.
    counter = counters_ptr + tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == parts - 1
    if is_last:
        tl.store(counter, 0)
        total = tl.zeros_like(total)
        for start in range(0, parts, AT_ONCE):
            for offset in tl.static_range(AT_ONCE):
                part = start + offset
                wanted = in_batch & (part < parts)
                # ".cg" passes by this SM's own cache, which does not see other SMs' stores.
                total += tl.load(pointers + part * m * padded_n, wanted, 0.0, cache_modifier=".cg")
    return total, is_last


@triton.jit
def _execute(ASM: tl.constexpr):
    """A line of PTX with no result. Triton's own `gdc_wait` cannot be interpreted."""
    tl.inline_asm_elementwise(ASM, "=r", [], tl.int32, False, 1)


@triton.jit
def _prefetch(words_ptr, first, steps, padded_n, BN: tl.constexpr, BK: tl.constexpr):
    """Bring the first weights into L2 while the kernel before this one finishes."""
    slabs = first * (BK // 64) + tl.minimum(tl.arange(0, 8), steps * (BK // 64) - 1)
    lines = tl.program_id(0) * (BN * 8) + tl.arange(0, BN // 4) * 32
    pointers = words_ptr + (slabs * (padded_n * 8))[:, None] + lines[None, :]
    asm: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(asm, "=r,l", [pointers], tl.int32, False, 1)
