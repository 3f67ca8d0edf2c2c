/* The GEMM's ring of stages, its stream-K schedule, and the merge of a tile's partial sums.
   gemm/__init__.py explains them. */
enum { PRODUCERS = 128, CONSUMERS = 256, CONSUMER_WARPS = 8 };

template <class T, int N> DEVICE void pin(T (&x)[N]) { EACH(i, N) pin(x[i]); }

/* Each stage has a barrier that says that it is full, and one that says that it is free. */
template <int STAGES> struct Ring {
    u32 barriers, stage = 0, lap = 0;

    DEVICE Ring(u64 *first) : barriers(in_smem(first)) {
        if (threadIdx.x < 2 * STAGES)
            barrier_start(barriers + 8 * threadIdx.x, threadIdx.x < STAGES ? PRODUCERS : CONSUMER_WARPS);
        __syncthreads();
    }
    DEVICE Ring next() const {
        Ring moved = *this;
        if (++moved.stage == STAGES) moved.stage = 0, moved.lap ^= 1;
        return moved;
    }
    DEVICE u32 full() const { return barriers + 8 * stage; }
    DEVICE u32 free() const { return full() + 8 * STAGES; }

    DEVICE void wait_until_free() const { barrier_wait(free(), lap ^ 1); }
    DEVICE void fill() const { barrier_arrive_after_copies(full()); }
    DEVICE int is_full() const { return barrier_has_ended(full(), lap); }
    DEVICE void wait_until_full(int was_full = 0) const {
        barrier_wait(full(), lap, was_full), wgmma_see_smem();
    }
};

/* A block's work, as the steps `start <= step < stop` of one `tile` after another. The first
   `whole` tiles go to the blocks in turn. The steps of the rest, end to end, are cut into equal
   runs for `sharers` blocks. `configs.Gemm.nanoseconds` follows the same rule. */
template <int STEPS, int MAX_SPLITS, int MERGE_STEPS, int UNEVEN_STEPS> struct Schedule {
    idx tile, whole, coming;
    int start, stop, block, blocks, sharers, shared_steps, at = 0, end = 0;

    DEVICE Schedule(idx tiles, int block, int blocks) : coming(block), block(block), blocks(blocks) {
        const int rest = tiles % blocks, most = LEAST(rest * MAX_SPLITS, blocks);
        const int even = DIVIDE(most, rest) * rest;
        shared_steps = rest * STEPS;
        const int if_even = DIVIDE(shared_steps, even) + MERGE_STEPS;
        const int if_uneven = DIVIDE(shared_steps, most) + MERGE_STEPS + UNEVEN_STEPS;
        sharers = STEPS <= LEAST(if_even, if_uneven) ? 0 : if_even <= if_uneven ? even : most;
        whole = sharers ? tiles - rest : tiles;
        if (block < sharers) at = first_of(block), end = first_of(block + 1);
    }
    DEVICE int first_of(int sharer) { return DIVIDE(sharer * shared_steps, sharers); }
    DEVICE int sharer_of(int step) { return DIVIDE((step + 1) * sharers - 1, shared_steps); }

    DEVICE bool next() {
        if (coming < whole) return tile = coming, coming += blocks, start = 0, stop = STEPS, true;
        if (at == end) return false;
        tile = whole + at / STEPS, start = at % STEPS, stop = LEAST(start + end - at, STEPS);
        return at += stop - start, true;
    }

    /* True in the one warp where `sums` have become those of the whole depth. It is the last to
       arrive, and adds the parts in their order. If the first part ends a longer run, the others
       are probably done, so it looks before it stores its own. Only the first `height` rows are live. */
    template <int MMAS, int N>
    DEVICE bool merge(f32 (&sums)[MMAS][N], int height, f32 *scratch, int *counters) {
        if (MAX_SPLITS == 1 || stop - start == STEPS) return true;
        const int shared = tile - whole, lane = threadIdx.x % 32;
        const int first = sharer_of(shared * STEPS), last = sharer_of(shared * STEPS + STEPS - 1);
        const int shift = threadIdx.x / 32 * 4; /* Each warp has four bits of the tile's counter. */
        f32 *const parts = scratch + shared * (MMAS * N * CONSUMERS) + 4 * threadIdx.x;
        const auto all_others_came = [&](u32 added) {
            __syncwarp();
            const u32 came = lane ? 0 : arrive(&counters[shared], added << shift);
            if (shuffle(came >> shift, 0) % 16 != last - first) return false;
            if (!lane) count_back(&counters[shared], last - first + added << shift);
            return __syncwarp(), true;
        };
        if (block != first || first_of(block) == shared * STEPS || !all_others_came(0)) {
            f32x4 *const own = (f32x4 *)(parts + block * (MMAS * N * CONSUMERS));
            EACH(i, N / 4) EACH(m, MMAS) {
                const f32 *x = &sums[m][4 * i];
                if (8 * i < height) own[(i * MMAS + m) * CONSUMERS] = f32x4(x[0], x[1], x[2], x[3]);
            }
            if (!all_others_came(1)) return false;
        }
        /* The first two parts may change places, so each of those blocks starts from its own. */
        const int held = block <= first + 1;
        if (!held) EACH(m, MMAS) EACH(i, N) sums[m][i] = 0;
        /* Loads are in flight as registers allow: some rows of one part, or all rows of some parts. */
        constexpr int CELLS = MMAS * N / 4, ROUND = CELLS > 16 ? 8 : CELLS, PARTS = CELLS > 16 ? 1 : 24 / CELLS;
        _Pragma("unroll 1") for (int turn = first + held; turn <= last; turn += PARTS)
            EACH(round, (CELLS + ROUND - 1) / ROUND) {
                f32 x[PARTS][ROUND][4];
                EACH(p, PARTS) EACH(i, ROUND) {
                    const int cell = round * ROUND + i, other = turn + p == block && held ? first : turn + p;
                    const f32 *const from = parts + (other * CELLS + cell) * (4 * CONSUMERS);
                    load_sums(x[p][i], from, other <= last && cell / MMAS * 8 < height);
                }
                EACH(p, PARTS) EACH(i, ROUND) EACH(j, 4) {
                    const int cell = round * ROUND + i;
                    if (cell < CELLS) sums[cell % MMAS][cell / MMAS * 4 + j] += x[p][i][j];
                }
            }
        return true;
    }
};
