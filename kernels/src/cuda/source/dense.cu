// Dense layers. A small one is a single kernel for each of its three products, as a launch costs more than its
// arithmetic. A large one goes to cuBLAS, and only its ends are here.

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
__device__ void multiply(A a, B b, unsigned first, unsigned end, float (&sums)[EACH]) {
    __shared__ float left[TILE][TILE + 1], right[TILE][TILE + 1];
    for (unsigned start = first; start < end; start += TILE) {
        const unsigned depth = end - start < TILE ? end - start : TILE;
        if (start > first) __syncthreads();
        for (unsigned i = 0; i < EACH; i++) {
            const unsigned a_k = A_ALONG_K ? TILE_COL : TILE_ROW(i), row = A_ALONG_K ? TILE_ROW(i) : TILE_COL;
            const unsigned b_k = B_ALONG_K ? TILE_COL : TILE_ROW(i), col = B_ALONG_K ? TILE_ROW(i) : TILE_COL;
            if (a_k < depth) left[a_k][row] = a(blockIdx.x * TILE + row, start + a_k);
            if (b_k < depth) right[b_k][col] = b(blockIdx.y * TILE + col, start + b_k);
        }
        __syncthreads();
        for (unsigned k = 0; k < depth; k++)
            for (unsigned i = 0; i < EACH; i++) sums[i] += left[k][TILE_ROW(i)] * right[k][TILE_COL];
    }
}

extern "C" __global__ void dense(Matrix x, Matrix weight, const float *bias, int activation, Matrix y) {
    float sums[EACH] = {};
    multiply<true, true>([&](unsigned row, unsigned k) { return row < y.rows ? x.at(row, k) : 0.0f; },
                         [&](unsigned col, unsigned k) { return col < y.cols ? weight.at(col, k) : 0.0f; },
                         0, x.cols, sums);
    for (unsigned i = 0; i < EACH; i++) {
        const unsigned row = blockIdx.x * TILE + TILE_ROW(i), col = blockIdx.y * TILE + TILE_COL;
        if (row < y.rows && col < y.cols) y.at(row, col) = activated(activation, sums[i] + bias[col]);
    }
}

extern "C" __global__ void dense_input_gradient(Matrix dy, Matrix weight, int accumulate, int activation, Matrix x,
                                                Matrix dx) {
    float sums[EACH] = {};
    multiply<true, false>([&](unsigned row, unsigned k) { return row < dx.rows ? dy.at(row, k) : 0.0f; },
                          [&](unsigned col, unsigned k) { return col < dx.cols ? weight.at(k, col) : 0.0f; },
                          0, dy.cols, sums);
    for (unsigned i = 0; i < EACH; i++) {
        const unsigned row = blockIdx.x * TILE + TILE_ROW(i), col = blockIdx.y * TILE + TILE_COL;
        if (row >= dx.rows || col >= dx.cols) continue;
        const float sum = sums[i] + (accumulate ? dx.at(row, col) : 0.0f);
        dx.at(row, col) = activation == IDENTITY ? sum : derived(activation, x.at(row, col), sum);
    }
}

// The grid's last axis shares out the rows of a sum. Whether this block has the whole sum, as only one does.
template <unsigned N> __device__ bool join_shares(float (&sums)[N], Workspace workspace) {
    if (gridDim.z == 1) return true;
    const unsigned tile = blockIdx.x * gridDim.y + blockIdx.y;
    volatile float *partials = (float *)workspace.partials + tile * gridDim.z * N * BLOCK + threadIdx.x;
    for (unsigned i = 0; i < N; i++) partials[(blockIdx.z * N + i) * BLOCK] = sums[i];
    if (!is_last(workspace.counters + tile, gridDim.z)) return false;
    for (unsigned i = 0; i < N; i++) sums[i] = 0.0f;
    for (unsigned share = 0; share < gridDim.z; share++)
        for (unsigned i = 0; i < N; i++) sums[i] += partials[(share * N + i) * BLOCK];
    return true;
}

__device__ inline unsigned share_start(unsigned rows, unsigned share) { return (Count)rows * share / gridDim.z; }

// The bias is the weight of one more input, which is always 1.
extern "C" __global__ void dense_weight_gradient(Matrix x, Matrix dy, Matrix weight, float *bias, Workspace workspace) {
    float sums[EACH] = {};
    multiply<false, false>([&](unsigned output, unsigned row) { return output < dy.cols ? dy.at(row, output) : 0.0f; },
                           [&](unsigned input, unsigned row) { return input < x.cols ? x.at(row, input) : 1.0f; },
                           share_start(dy.rows, blockIdx.z), share_start(dy.rows, blockIdx.z + 1), sums);
    if (!join_shares(sums, workspace)) return;
    for (unsigned i = 0; i < EACH; i++) {
        const unsigned output = blockIdx.x * TILE + TILE_ROW(i), input = blockIdx.y * TILE + TILE_COL;
        if (output < dy.cols && input <= x.cols) (input < x.cols ? weight.at(output, input) : bias[output]) += sums[i];
    }
}

extern "C" __global__ void bias_gradient(Matrix dy, float *bias, Workspace workspace) {
    __shared__ float lines[LINES][TILE];
    const unsigned col = blockIdx.x * TILE + TILE_COL, end = col < dy.cols ? share_start(dy.rows, blockIdx.z + 1) : 0;
    float sum[1] = {};
    for (unsigned row = share_start(dy.rows, blockIdx.z) + TILE_ROW(0); row < end; row += LINES) sum[0] += dy.at(row, col);
    if (!join_shares(sum, workspace)) return;
    lines[TILE_ROW(0)][TILE_COL] = sum[0];
    __syncthreads();
    if (threadIdx.x >= TILE || col >= dy.cols) return;
    for (unsigned line = 1; line < LINES; line++) sum[0] += lines[line][TILE_COL];
    bias[col] += sum[0];
}

extern "C" __global__ void activate(const float *bias, int activation, Matrix y) {
    ELEMENT(y.rows, y.cols);
    y.at(row, col) = activated(activation, y.at(row, col) + bias[col]);
}

extern "C" __global__ void derive(int activation, Matrix y, Matrix dy, Matrix dx) {
    ELEMENT(dx.rows, dx.cols);
    dx.at(row, col) = derived(activation, y.at(row, col), dy.at(row, col));
}
