// What a layer's own kernels share with the fused ones, so that both give the same bits.

enum { IDENTITY, TANH, RELU };

// A block computes a square of this side. A thread has one column of it, in every `LINES`th row.
constexpr unsigned TILE = 32, LINES = BLOCK / TILE, EACH = TILE / LINES;

#define TILE_COL (threadIdx.x % TILE)
#define TILE_ROW(i) (threadIdx.x / TILE + (i) * LINES)

__device__ inline float activated(int activation, float x) {
    return activation == TANH ? tanhf(x) : activation == RELU && x < 0.0f ? 0.0f : x;
}

__device__ inline float derived(int activation, float y, float gradient) {
    return activation == TANH ? gradient * (1.0f - y * y) : activation == RELU && !(y > 0.0f) ? 0.0f : gradient;
}

// Sums `a(row, k) × b(col, k)` over `first..end`, for this block's tile. Both give 0 outside their matrices.
// A flag says that neighbouring k are neighbours in memory, so that neighbouring threads should read those.
template <bool A_ALONG_K, bool B_ALONG_K, class A, class B>
__device__ void multiply(Grid grid, A a, B b, unsigned first, unsigned end, float (&sums)[EACH]) {
    __shared__ float left[TILE][TILE + 1], right[TILE][TILE + 1];
    for (unsigned start = first; start < end; start += TILE) {
        const unsigned depth = end - start < TILE ? end - start : TILE;
        if (start > first) __syncthreads();
        for (unsigned i = 0; i < EACH; i++) {
            const unsigned a_k = A_ALONG_K ? TILE_COL : TILE_ROW(i), row = A_ALONG_K ? TILE_ROW(i) : TILE_COL;
            const unsigned b_k = B_ALONG_K ? TILE_COL : TILE_ROW(i), col = B_ALONG_K ? TILE_ROW(i) : TILE_COL;
            if (a_k < depth) left[a_k][row] = a(grid.x * TILE + row, start + a_k);
            if (b_k < depth) right[b_k][col] = b(grid.y * TILE + col, start + b_k);
        }
        __syncthreads();
        for (unsigned k = 0; k < depth; k++)
            for (unsigned i = 0; i < EACH; i++) sums[i] += left[k][TILE_ROW(i)] * right[k][TILE_COL];
    }
}

// With no `means`, nothing is normalised. With no `choice`, every row takes the first statistics.
__device__ inline float gathered(Matrix from, Matrix rows, Matrix means, Matrix scales, Words choice, float clip,
                                 unsigned row, unsigned col) {
    const Count source = below(rows.listed(row), from.rows);
    float x = from.at(source, col);
    if (means.rows) {
        const unsigned chosen = choice.len ? __float_as_uint(choice.start[below(source, choice.len)]) : 0;
        x = (x - means.at(below(chosen, means.rows), col)) * scales.at(chosen, col);
        x = x < -clip ? -clip : x > clip ? clip : x;
    }
    return x;
}

__device__ inline void finish_input_gradient(float sum, bool accumulate, int activation, Matrix x, Matrix dx, unsigned row,
                                             unsigned col) {
    sum += accumulate ? dx.at(row, col) : 0.0f;
    dx.at(row, col) = activation == IDENTITY ? sum : derived(activation, x.at(row, col), sum);
}

// The grid's last axis shares out the rows of a sum. Whether this block has the whole sum, as only one does.
template <unsigned N> __device__ bool join_shares(Grid grid, float (&sums)[N], Workspace workspace) {
    if (grid.depth == 1) return true;
    const unsigned tile = grid.x * grid.height + grid.y;
    volatile float *partials = (float *)workspace.partials + tile * grid.depth * N * BLOCK + threadIdx.x;
    for (unsigned i = 0; i < N; i++) partials[(grid.z * N + i) * BLOCK] = sums[i];
    if (!is_last(workspace.counters + tile, grid.depth)) return false;
    for (unsigned i = 0; i < N; i++) sums[i] = 0.0f;
    for (unsigned share = 0; share < grid.depth; share++)
        for (unsigned i = 0; i < N; i++) sums[i] += partials[(share * N + i) * BLOCK];
    return true;
}

__device__ inline unsigned share_start(Grid grid, unsigned rows, unsigned share) { return (Count)rows * share / grid.depth; }

// The bias is the weight of one more input, which is always 1.
__device__ inline void add_weight_gradient(Grid grid, Matrix x, Matrix dy, Matrix weight, float *bias, Workspace workspace) {
    float sums[EACH] = {};
    multiply<false, false>(grid, [&](unsigned output, unsigned row) { return output < dy.cols ? dy.at(row, output) : 0.0f; },
                           [&](unsigned input, unsigned row) { return input < x.cols ? x.at(row, input) : 1.0f; },
                           share_start(grid, dy.rows, grid.z), share_start(grid, dy.rows, grid.z + 1), sums);
    if (!join_shares(grid, sums, workspace)) return;
    for (unsigned i = 0; i < EACH; i++) {
        const unsigned output = grid.x * TILE + TILE_ROW(i), input = grid.y * TILE + TILE_COL;
        if (output < dy.cols && input <= x.cols) (input < x.cols ? weight.at(output, input) : bias[output]) += sums[i];
    }
}

__device__ inline void add_bias_gradient(Grid grid, Matrix dy, float *bias, Workspace workspace) {
    __shared__ float lines[LINES][TILE];
    const unsigned col = grid.x * TILE + TILE_COL, end = col < dy.cols ? share_start(grid, dy.rows, grid.z + 1) : 0;
    float sum[1] = {};
    for (unsigned row = share_start(grid, dy.rows, grid.z) + TILE_ROW(0); row < end; row += LINES) sum[0] += dy.at(row, col);
    if (!join_shares(grid, sum, workspace)) return;
    lines[TILE_ROW(0)][TILE_COL] = sum[0];
    __syncthreads();
    if (threadIdx.x >= TILE || col >= dy.cols) return;
    for (unsigned line = 1; line < LINES; line++) sum[0] += lines[line][TILE_COL];
    bias[col] += sum[0];
}
