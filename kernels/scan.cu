// The Mamba, Mamba-2 and gated DeltaNet recurrences. The state is [head][line][state_dim] in f32, padded here with zeros
// to N. Lines never mix, so they are divided freely among threads.
//
// `scan_rows` takes one row after another: decode, and all of Mamba, whose decay differs for every element. It is bound
// by reading and writing the state. `conv_scan` does the same with the convolution before it and the norm after it, and
// `scan_channels` for a DeltaNet whose channels each have their decay.
//
// Mamba-2 and DeltaNet prefill in chunks of 32 rows. With G the running sum of log-decays in a chunk, both are
//     out_i = exp(G_i) S q_i + sum over j <= i of M_ij u_j,    M_ij = exp(G_i - G_j) q_i . k_j
//     S'    = exp(G_31) S    + sum over j of exp(G_31 - G_j) u_j k_j^T
// where u_j = delta_j x_j in Mamba-2, and in DeltaNet u = T (x - exp(G) S k) with T = (I + A)^-1 diag(beta) and
// A_ij = beta_i exp(G_i - G_j) k_i . k_j below the diagonal. `plan_chunks` finds M and T for all chunks at once, and
// `scan_chunks` then carries the state through them in registers. Products are tf32, which has the range of f32.
//
// module scan_16: N=16
// module scan_64: N=64
// module scan_128: N=128
// module scan_256: N=256
#include "conv.cuh"
#include "mma.cuh"

enum Kind : u32 { MAMBA, MAMBA2, DELTA_NET };

struct Scan {
    // `extra` is Mamba's gate or DeltaNet's beta.
    View x, b, c, dt, extra, out;
    const float *dt_bias, *a, *skip;
    const Tile* tiles;
    States states;
    Kind kind;
    u32 heads, head_dim, state_dim, groups, tiled_groups;
    float eps;
    // Of a channel's log-decay, unless it is 0.
    float floor;

    INLINE u32 group_of(u32 head) const { return tiled_groups ? head % groups : head / (heads / groups); }
    INLINE u32 head_of(u32 group, u32 index) const { return tiled_groups ? index * groups + group : group * (heads / groups) + index; }
    INLINE bool leads_group(u32 head) const { return tiled_groups ? head < groups : head % (heads / groups) == 0; }

    INLINE float biased(u32 row, u32 column) const { return dt.load(row, column) + read_constant(dt_bias + column); }
    INLINE float delta(u32 row, u32 head) const { return softplus(biased(row, head)); }

    // What DeltaNet multiplies k and q by, given their sums of squares.
    INLINE float k_factor(float squares) const { return fast_rsqrt(squares + eps); }
    INLINE float q_factor(float squares) const { return fast_rsqrt((squares + eps) * float(state_dim)); }
};

// A block takes so many lines, and half a warp one of them.
constexpr u32 LINES = 16;

// `inputs` gives x for a row and a line, and b and c for a row, a group and a column of the state.
template <class Inputs>
INLINE void scan_line(const Scan& s, const Tile& tile, Inputs inputs) {
    constexpr u32 EACH = N / 16;
    u32 wanted = blockIdx.y * LINES + threadIdx.x / 16, first = threadIdx.x % 16;
    bool real = wanted < s.x.width;
    u32 line = real ? wanted : 0, head = line / s.head_dim, group = s.group_of(head);
    u32 at = line * s.state_dim + first;
    auto exists = [&](u32 i) { return 16 * i < s.state_dim; };

    float state[EACH], rates[EACH], skip = s.skip ? read_constant(s.skip + head) : 0.0f;
    UNROLL for (u32 i = 0; i < EACH; i++) {
        state[i] = real && exists(i) && tile.state_from != NO_STATE ? s.states.in(tile.state_from)[at + 16 * i] : 0.0f;
        rates[i] = read_constant(s.a + (s.kind == MAMBA && exists(i) ? at + 16 * i : head)) * LOG2_E;
    }
    ROLLED for (u32 row = tile.first_row; row < tile.first_row + tile.span_rows; row++) {
        float x = inputs.x(row, line), delta = s.delta(row, head), extra = s.extra.load_or_zero(row, head);
        float b[EACH], c[EACH], u = delta * x, y = 0.0f, y_factor = 1.0f;
        UNROLL for (u32 i = 0; i < EACH; i++) {
            b[i] = exists(i) ? inputs.b(row, group, first + 16 * i) : 0.0f;
            c[i] = exists(i) ? inputs.c(row, group, first + 16 * i) : 0.0f;
            state[i] *= fast_exp2(delta * rates[i]);
        }
        if (s.kind == DELTA_NET) {
            float bb = 0.0f, cc = 0.0f, recalled = 0.0f;
            UNROLL for (u32 i = 0; i < EACH; i++) bb += b[i] * b[i], cc += c[i] * c[i], recalled += state[i] * b[i];
            float k_factor = s.k_factor(warp_sum<16>(bb));
            u = sigmoid(extra) * (x - k_factor * warp_sum<16>(recalled)) * k_factor;
            y_factor = s.q_factor(warp_sum<16>(cc));
        }
        UNROLL for (u32 i = 0; i < EACH; i++) y += (state[i] += u * b[i]) * c[i];
        y = y_factor * warp_sum<16>(y) + skip * x;
        if (real && first == 0) s.out.row(row)[line] = s.kind == MAMBA ? y * silu(extra) : y;
    }
    UNROLL for (u32 i = 0; i < EACH; i++) if (real && exists(i)) s.states.in(tile.state_to)[at + 16 * i] = state[i];
}

// Block x takes a span by its first tile, y is a head and z a run of 16 lines, half a warp for each. The decays, k and q
// of several rows at a time are found first, by half a warp for each row.
KERNEL(256) scan_channels(Scan s) {
    constexpr u32 EACH = N / 16, ROWS = N <= 128 ? 16 : 8;
    __shared__ float decays[ROWS][N], keys[ROWS][N], queries[ROWS][N], values[ROWS][16], betas[ROWS];
    Tile tile = s.tiles[blockIdx.x];
    if (tile.rows_before > 0) return;
    u32 head = blockIdx.y, own = threadIdx.x / 16, first = threadIdx.x % 16, column = s.group_of(head) * s.state_dim + first;
    auto line_of = [&](u32 index) { return head * s.head_dim + min(16 * blockIdx.z + index, s.head_dim - 1); };
    auto exists = [&](u32 i) { return 16 * i < s.state_dim; };
    bool real = 16 * blockIdx.z + own < s.head_dim;
    u32 at = line_of(own) * s.state_dim + first;
    float state[EACH], rate = __ldg(s.a + head);
    UNROLL for (u32 i = 0; i < EACH; i++)
        state[i] = real && exists(i) && tile.state_from != NO_STATE ? s.states.in(tile.state_from)[at + 16 * i] : 0.0f;

    ROLLED for (u32 done = 0; done < tile.span_rows; done += ROWS) {
        u32 rows = min(ROWS, tile.span_rows - done);
        // Whole warps, for the sums.
        if (own / 2 * 2 < rows) {
            u32 row = tile.first_row + done + min(own, rows - 1);
            float kk = 0.0f, qq = 0.0f;
            _Pragma("unroll 2") for (u32 i = 0; i < N; i += 16) {
                bool used = i < s.state_dim;
                float k = used ? s.b.read(row, column + i) : 0.0f, q = used ? s.c.read(row, column + i) : 0.0f;
                float z = used ? s.biased(row, head * s.state_dim + first + i) : 0.0f;
                decays[own][first + i] = fast_exp(s.floor != 0.0f ? s.floor * sigmoid(-rate * z) : rate * softplus(z));
                keys[own][first + i] = k;
                queries[own][first + i] = q;
                kk += k * k;
                qq += q * q;
            }
            float k_factor = s.k_factor(warp_sum<16>(kk)), q_factor = s.q_factor(warp_sum<16>(qq));
            _Pragma("unroll 2") for (u32 i = first; i < N; i += 16) {
                keys[own][i] *= k_factor;
                queries[own][i] *= q_factor;
            }
            values[own][first] = s.x.read(row, line_of(first));
            if (first == 0) betas[own] = sigmoid(s.extra.read(row, head));
        }
        __syncthreads();
        ROLLED for (u32 row = 0; row < rows; row++) {
            float recalled = 0.0f, y = 0.0f;
            UNROLL for (u32 i = 0; i < EACH; i++) recalled += (state[i] *= decays[row][16 * i + first]) * keys[row][16 * i + first];
            float u = betas[row] * (values[row][own] - warp_sum<16>(recalled));
            UNROLL for (u32 i = 0; i < EACH; i++) y += (state[i] += u * keys[row][16 * i + first]) * queries[row][16 * i + first];
            y = warp_sum<16>(y);
            if (real && first == 0) s.out.row(tile.first_row + done + row)[line_of(own)] = y;
        }
        __syncthreads();
    }
    UNROLL for (u32 i = 0; i < EACH; i++) if (real && exists(i)) s.states.in(tile.state_to)[at + 16 * i] = state[i];
}

struct GlobalInputs {
    const Scan& s;

    INLINE float x(u32 row, u32 line) const { return s.x.read(row, line); }
    INLINE float b(u32 row, u32 group, u32 column) const { return s.b.read(row, group * s.state_dim + column); }
    INLINE float c(u32 row, u32 group, u32 column) const { return s.c.read(row, group * s.state_dim + column); }
};

// Block x takes a span by its first tile.
KERNEL(16 * LINES) scan_rows(Scan s) {
    Tile tile = s.tiles[blockIdx.x];
    if (tile.rows_before == 0) scan_line(s, tile, GlobalInputs{s});
}

constexpr u32 NARROW_ROWS = 8;

// For each row: the b and c of a block's group, and the x of its lines.
struct SharedInputs {
    float (*rows)[2 * N + LINES];
    u32 first_row, state_dim;

    INLINE float x(u32 row, u32 line) const { return rows[row - first_row][2 * state_dim + line % LINES]; }
    INLINE float b(u32 row, u32, u32 column) const { return rows[row - first_row][column]; }
    INLINE float c(u32 row, u32, u32 column) const { return rows[row - first_row][state_dim + column]; }
};

// out = rms(a head of the scan's output) * silu(gate), unless the norm is absent.
struct HeadNorm {
    Rms rms;
    View gate, out;

    // A warp takes a head of up to 256 lines.
    INLINE void apply(const Scan& s, u32 row, u32 head) const {
        float values[8], squares = 0.0f;
        u32 first = head * s.head_dim + lane_id();
        auto exists = [&](u32 i) { return lane_id() + 32 * i < s.head_dim; };
        UNROLL for (u32 i = 0; i < 8; i++) values[i] = exists(i) ? read_published(s.out.row(row) + first + 32 * i) : 0.0f;
        UNROLL for (u32 i = 0; i < 8; i++) {
            squares += values[i] * values[i];
            if (exists(i)) values[i] *= read_constant(rms.weight + first + 32 * i) * silu(gate.load(row, first + 32 * i));
        }
        float factor = inverse_rms(warp_sum(squares), s.head_dim, rms.eps);
        UNROLL for (u32 i = 0; i < 8; i++)
            if (exists(i)) out.row(row)[first + 32 * i] = factor * values[i];
    }
};

// Block x takes a span of up to 8 rows, and y some lines of one head. It convolves the channels that it needs, which
// start at `x_at`, `b_at` and `c_at`; a ninth warp makes that one turn for a state of 128. A group's blocks all read the
// old state of its b and c, so the last of them to finish writes the new one. It also normalises the group's heads.
KERNEL(16 * LINES + 32) conv_scan(Scan s, Convolution conv, HeadNorm norm, u32* arrivals, u32 x_at, u32 b_at, u32 c_at) {
    __shared__ float convolved[NARROW_ROWS][2 * N + LINES];
    Tile tile = read_constant(s.tiles + blockIdx.x);
    u32 first_line = blockIdx.y * LINES, group = s.group_of(first_line / s.head_dim), common = 2 * s.state_dim;
    auto channel = [&](u32 i) {
        if (i >= common) return x_at + first_line + i - common;
        return group * s.state_dim + (i < s.state_dim ? b_at + i : c_at + i - s.state_dim);
    };
    if (tile.state_from != NO_STATE)
        prefetch(s.states.in(tile.state_from) + first_line * s.state_dim, 4 * LINES * s.state_dim, threadIdx.x, blockDim.x);
    await_earlier_launches();

    ROLLED for (u32 i = threadIdx.x; i < common + LINES; i += blockDim.x) {
        Window<8> window(conv, tile, channel(i));
        ROLLED for (u32 row = 0; row < tile.rows; row++)
            convolved[row][i] = window.slide(conv.x.load(tile.first_row + row, channel(i)), conv.activation);
    }
    __syncthreads();
    if (threadIdx.x < 16 * LINES) scan_line(s, tile, SharedInputs{convolved, tile.first_row, s.state_dim});
    else if (lane_id() < LINES) conv.save(tile, channel(common + lane_id()));

    u32 heads = s.heads / s.groups;
    if (!arrives_last(arrivals + blockIdx.x * s.groups + group, heads * s.head_dim / LINES)) return;
    ROLLED for (u32 job = warp_id(); job < tile.rows * heads && norm.rms.weight; job += blockDim.x / 32)
        norm.apply(s, tile.first_row + job / heads, s.head_of(group, job % heads));
    ROLLED for (u32 i = threadIdx.x; i < common; i += blockDim.x) conv.save(tile, channel(i));
}

constexpr u32 CHUNK = 32;

// What `plan_chunks` leaves for each chunk and group, and for each chunk and head. They are copied to shared memory as
// they are: rows of 8 floats more than a multiple of 32 make a fragment's loads free of bank conflicts.
struct Keys {
    float k[CHUNK][(N + 31) / 32 * 32 + 8], q[CHUNK][(N + 31) / 32 * 32 + 8];

    // K is read both along and across its rows. Swapping rows 4 and 5, and 6 and 7, of every 8 suits both.
    static INLINE u32 place(u32 row) { return row ^ (row >> 2 & 1); }
};

struct Mixing {
    float m[CHUNK][CHUNK + 8], t[CHUNK][CHUNK + 8];
    // exp(G_i), exp(G_31 - G_i) and delta_i.
    float since_start[CHUNK], until_end[CHUNK], delta[CHUNK];
};

struct Chunk {
    Keys keys;
    Mixing mixing;
};

INLINE float2 pair_at(const float* first) { return *reinterpret_cast<const float2*>(first); }

template <class T>
INLINE void copy_out(T* to, const T& from) {
    ROLLED for (u32 at = threadIdx.x; at < sizeof(T) / 16; at += blockDim.x)
        reinterpret_cast<uint4*>(to)[at] = reinterpret_cast<const uint4*>(&from)[at];
}

template <class T>
INLINE void copy_in(T& to, const T* from) {
    _Pragma("unroll 4") for (u32 at = threadIdx.x; at < sizeof(T) / 16; at += blockDim.x)
        copy_async(shared_address(&to) + 16 * at, reinterpret_cast<const uint4*>(from) + at);
}

// Block x is half a tile and y a head. Rows beyond the end get k = q = 0 and no decay, so they change nothing.
KERNEL(128) plan_chunks(Scan s, Keys* all_keys, Mixing* all_mixing) {
    __shared__ float decays[CHUNK], betas[CHUNK], lower[CHUNK][CHUNK + 1];
    auto& [keys, mixing] = *reinterpret_cast<Chunk*>(dynamic_shared);
    Tile tile = s.tiles[blockIdx.x / 2];
    u32 skipped = blockIdx.x % 2 * CHUNK, head = blockIdx.y, group = s.group_of(head), lane = lane_id(), warp = warp_id();
    if (skipped >= tile.rows) return;
    u32 first_row = tile.first_row + skipped, rows = min(CHUNK, tile.rows - skipped);
    bool delta_net = s.kind == DELTA_NET;

    if (warp == 0) {
        float delta = lane < rows ? s.delta(first_row + lane, head) : 0.0f, decay = delta * s.a[head] * LOG2_E;
        UNROLL for (u32 distance = 1; distance < CHUNK; distance *= 2) {
            float earlier = __shfl_up_sync(ALL_LANES, decay, distance);
            if (lane >= distance) decay += earlier;
        }
        decays[lane] = decay;
        betas[lane] = delta_net && lane < rows ? sigmoid(s.extra.read(first_row + lane, head)) : 0.0f;
        mixing.since_start[lane] = fast_exp2(decay);
        mixing.until_end[lane] = fast_exp2(__shfl_sync(ALL_LANES, decay, CHUNK - 1) - decay);
        mixing.delta[lane] = delta;
    }
    _Pragma("unroll 2") for (u32 row = warp; row < CHUNK; row += 4) {
        constexpr u32 EACH = (N + 31) / 32;
        float k[EACH], q[EACH], kk = 0.0f, qq = 0.0f;
        UNROLL for (u32 i = 0; i < EACH; i++) {
            bool real = row < rows && 32 * i + lane < s.state_dim;
            k[i] = real ? s.b.read(first_row + row, group * s.state_dim + 32 * i + lane) : 0.0f;
            q[i] = real ? s.c.read(first_row + row, group * s.state_dim + 32 * i + lane) : 0.0f;
            kk += k[i] * k[i], qq += q[i] * q[i];
        }
        kk = warp_sum(kk), qq = warp_sum(qq);
        bool unit = delta_net && row < rows;
        UNROLL for (u32 i = 0; i < EACH; i++) {
            keys.k[Keys::place(row)][32 * i + lane] = round_tf32(k[i] * (unit ? s.k_factor(kk) : 1.0f));
            keys.q[Keys::place(row)][32 * i + lane] = round_tf32(q[i] * (unit ? s.q_factor(qq) : 1.0f));
        }
    }
    __syncthreads();

    // Warps 0 and 1 make 16 rows each of M, and warps 2 and 3 of A.
    if (warp < 2 || delta_net) {
        u32 g = lane / 4, t = lane % 4, top = warp % 2 * 16;
        const float* left = (warp < 2 ? keys.q : keys.k)[top + Keys::place(g)] + 2 * t;
        float dots[4][4] = {};
        _Pragma("unroll 2") for (u32 k = 0; k < N; k += 8) {
            float2 upper = pair_at(left + k), under = pair_at(left + sizeof(keys.k[0]) / 4 * 8 + k);
            UNROLL for (u32 n = 0; n < 4; n++)
                mma_tf32(dots[n], {upper.x, upper.y, under.x, under.y}, pair_at(&keys.k[8 * n + Keys::place(g)][k + 2 * t]));
        }
        UNROLL for (u32 at = 0; at < 16; at++) {
            u32 i = top + g + at / 2 % 2 * 8, j = at / 4 * 8 + 2 * t + at % 2;
            float value = j <= i ? dots[at / 4][at % 4] * fast_exp2(decays[i] - decays[j]) : 0.0f;
            if (warp < 2) mixing.m[i][j] = round_tf32(value);
            else lower[i][j] = betas[i] * value;
        }
    }
    __syncthreads();

    // Forward substitution: each lane finds one column of T.
    if (warp == 0 && delta_net) {
        ROLLED for (u32 i = 0; i < CHUNK; i++) {
            float sum = i == lane ? betas[i] : 0.0f;
            _Pragma("unroll 4") for (u32 j = 0; j < i; j++) sum -= lower[i][j] * mixing.t[j][lane];
            mixing.t[i][lane] = sum;
        }
        ROLLED for (u32 i = 0; i < CHUNK; i++) mixing.t[i][lane] = round_tf32(mixing.t[i][lane]);
    }
    __syncthreads();
    copy_out(all_mixing + blockIdx.x * s.heads + head, mixing);
    if (s.leads_group(head)) copy_out(all_keys + blockIdx.x * s.groups + group, keys);
}

using Fragments = float[CHUNK / 8][4];

// sums[line][i] += the sum over j <= i of values[line][j] * matrix[i][j].
INLINE void mix(Fragments& sums, const Fragments& values, const float (&matrix)[CHUNK][CHUNK + 8]) {
    UNROLL for (u32 j = 0; j < CHUNK / 8; j++) {
        float a[4];
        UNROLL for (u32 e = 0; e < 4; e++) a[e] = round_tf32(values[j][e]);
        UNROLL for (u32 i = j; i < CHUNK / 8; i++)
            mma_tf32(sums[i], a, pair_at(&matrix[8 * i + lane_id() / 4][8 * j + lane_id() % 4 * 2]));
    }
}

// Block x takes a span by its first tile, y is a head and z a run of lines, 16 for each warp.
KERNEL(128) scan_chunks(Scan s, const Keys* all_keys, const Mixing* all_mixing) {
    // With one stage, a chunk's copy cannot overlap the work on the one before.
    constexpr u32 STAGES = N <= 128 ? 2 : 1;
    Tile tile = s.tiles[blockIdx.x];
    if (tile.rows_before > 0) return;
    u32 head = blockIdx.y, g = lane_id() / 4, t = lane_id() % 4, chunks = (tile.span_rows + CHUNK - 1) / CHUNK;
    u32 top = blockIdx.z * blockDim.x / 2 + 16 * warp_id() + g;
    bool delta_net = s.kind == DELTA_NET;
    Chunk* stages = reinterpret_cast<Chunk*>(dynamic_shared);
    auto fetch = [&](u32 chunk) {
        if (chunk < chunks) {
            copy_in(stages[chunk % STAGES].keys, all_keys + (2 * blockIdx.x + chunk) * s.groups + s.group_of(head));
            copy_in(stages[chunk % STAGES].mixing, all_mixing + (2 * blockIdx.x + chunk) * s.heads + head);
        }
        commit_copies();
    };
    if (STAGES > 1) fetch(0);

    // Element e of fragment n is line top + 8 (e / 2), and column 8 n + 2 t + e % 2 of the state or of the chunk.
    // Lines beyond the head's end repeat its last, and are not written.
    u32 lines[2] = {head * s.head_dim + min(top, s.head_dim - 1), head * s.head_dim + min(top + 8, s.head_dim - 1)};
    bool real[2] = {top < s.head_dim, top + 8 < s.head_dim};
    float state[N / 8][4] = {}, skip = s.skip ? s.skip[head] : 0.0f;
    auto move_state = [&](u32 page, u32 h, bool save) {
        float* line = s.states.in(page) + (lines[h] * s.state_dim + 2 * t);
        UNROLL for (u32 at = 0; at < N / 4; at++) {
            if (at % 4 == 0 && 4 * at >= s.state_dim) break;
            float &own = state[at / 2][2 * h + at % 2], &kept = line[at / 2 * 8 + at % 2];
            if (save) kept = own;
            else own = kept;
        }
    };
    UNROLL for (u32 h = 0; h < 2; h++)
        if (real[h] && tile.state_from != NO_STATE) move_state(tile.state_from, h, false);

    ROLLED for (u32 chunk = 0; chunk < chunks; chunk++) {
        u32 first_row = tile.first_row + chunk * CHUNK, rows = tile.span_rows - chunk * CHUNK;
        Fragments x, u = {}, out = {};
        auto row_of = [&](u32 at) { return at / 4 * 8 + 2 * t + at % 2; };
        // The last row stands in for those beyond the end, which have no effect.
        UNROLL for (u32 at = 0; at < 16; at++) x[at / 4][at % 4] = s.x.read(first_row + min(row_of(at), rows - 1), lines[at / 2 % 2]);
        fetch(chunk + STAGES - 1);
        await_copies<STAGES - 1>();
        __syncthreads();
        const auto& [keys, mixing] = stages[chunk % STAGES];
        auto of_row = [&](const float* values, u32 at) { return values[row_of(at)]; };
        auto recall = [&](Fragments& sums, const decltype(Keys::k)& with) {
            UNROLL for (u32 k = 0; k < N / 8; k++) {
                float a[4];
                UNROLL for (u32 e = 0; e < 4; e++) a[e] = round_tf32(state[k][e]);
                UNROLL for (u32 n = 0; n < CHUNK / 8; n++) mma_tf32(sums[n], a, pair_at(&with[8 * n + Keys::place(g)][8 * k + 2 * t]));
            }
            UNROLL for (u32 at = 0; at < 16; at++) sums[at / 4][at % 4] *= of_row(mixing.since_start, at);
        };

        if (delta_net) {
            Fragments surprise = {};
            recall(surprise, keys.k);
            UNROLL for (u32 at = 0; at < 16; at++) surprise[at / 4][at % 4] = x[at / 4][at % 4] - surprise[at / 4][at % 4];
            mix(u, surprise, mixing.t);
        } else {
            UNROLL for (u32 at = 0; at < 16; at++) u[at / 4][at % 4] = x[at / 4][at % 4] * of_row(mixing.delta, at);
        }
        recall(out, keys.q);
        mix(out, u, mixing.m);
        UNROLL for (u32 at = 0; at < 16; at++) {
            float result = out[at / 4][at % 4] + skip * x[at / 4][at % 4];
            if (real[at / 2 % 2] && row_of(at) < rows) s.out.row(first_row + row_of(at))[lines[at / 2 % 2]] = result;
        }

        float fade = mixing.since_start[CHUNK - 1];
        UNROLL for (u32 at = 0; at < N / 2; at++) state[at / 4][at % 4] *= fade;
        UNROLL for (u32 j = 0; j < CHUNK / 8; j++) {
            float a[4];
            UNROLL for (u32 e = 0; e < 4; e++) a[e] = round_tf32(u[j][e] * of_row(mixing.until_end, 4 * j + e));
            const float *even = keys.k[8 * j + Keys::place(2 * t)] + g, *odd = keys.k[8 * j + Keys::place(2 * t + 1)] + g;
            UNROLL for (u32 n = 0; n < N / 8; n++) mma_tf32(state[n], a, {even[8 * n], odd[8 * n]});
        }
        __syncthreads();
    }
    UNROLL for (u32 h = 0; h < 2; h++)
        if (real[h]) move_state(tile.state_to, h, true);
}
