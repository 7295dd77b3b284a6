// What all of troupe's CUDA kernels share. NVRTC compiles them at start-up, for the card in hand.
//
// No float is ever added atomically, and every sum has a fixed order, so results repeat.

typedef unsigned long long Count;

// Threads in every block.
constexpr unsigned BLOCK = 256;

struct Matrix {
    float *start;
    Count stride;
    unsigned rows, cols;
    __device__ float &at(Count row, unsigned col) const { return start[row * stride + col]; }
    __device__ unsigned listed(unsigned row) const { return __float_as_uint(at(row, 0)); }
};

struct Words {
    float *start;
    Count len;
};

// Where blocks leave their parts of a sum, and count themselves.
struct Workspace {
    void *partials;
    unsigned *counters;
};

struct Totals {
    double sum, squares, count;
};

// A block's place among those that work on one result, and how many those are along each axis.
struct Grid {
    unsigned x, y, z, width, height, depth;
};

__device__ inline Grid own_grid() { return {blockIdx.x, blockIdx.y, blockIdx.z, gridDim.x, gridDim.y, gridDim.z}; }

__device__ inline unsigned thread_number() { return blockIdx.x * BLOCK + threadIdx.x; }

// Gives this thread one element of a matrix of that size, or ends it.
#define ELEMENT(rows, cols)                         \
    if (thread_number() >= (rows) * (cols)) return; \
    const unsigned row = thread_number() / (cols), col = thread_number() % (cols)

// The host cannot check a number that is in the card's memory, so the kernel does.
__device__ inline Count below(Count index, Count end) {
    if (index >= end) __trap();
    return index;
}

// Whether this block is the last of `blocks` to get here, and so may read what the others wrote before.
__device__ inline bool is_last(unsigned *counter, unsigned blocks) {
    __shared__ bool last;
    __threadfence();
    __syncthreads();
    // The count goes back to 0 with the last.
    if (threadIdx.x == 0) last = atomicInc(counter, blocks - 1) == blocks - 1;
    __syncthreads();
    __threadfence();
    return last;
}

// Thread `i` of the first N gets the block's sum of `own[i]`.
template <unsigned N> __device__ double block_sums(const double (&own)[N]) {
    __shared__ double all[N][BLOCK + 1];
    for (unsigned i = 0; i < N; i++) all[i][threadIdx.x] = own[i];
    __syncthreads();
    double sums[4] = {};
    if (threadIdx.x < N)
        for (unsigned thread = 0; thread < BLOCK; thread += 4)
            for (unsigned i = 0; i < 4; i++) sums[i] += all[threadIdx.x][thread + i];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Adds up pairs of a sum and a sum of squares over the whole grid, into one of `totals` for each pair.
template <unsigned N>
__device__ void summarise(Grid grid, double (&own)[N], Workspace workspace, Totals *totals, bool accumulate, unsigned count) {
    volatile double *partials = (double *)workspace.partials;
    double sum = block_sums(own);
    if (grid.width > 1) {
        if (threadIdx.x < N) partials[grid.x * N + threadIdx.x] = sum;
        if (!is_last(workspace.counters, grid.width)) return;
        for (unsigned i = 0; i < N; i++) {
            own[i] = 0.0;
            for (unsigned block = threadIdx.x; block < grid.width; block += BLOCK) own[i] += partials[block * N + i];
        }
        sum = block_sums(own);
    }
    if (threadIdx.x >= N) return;
    Totals &total = totals[threadIdx.x / 2];
    double &field = threadIdx.x % 2 ? total.squares : total.sum;
    field = (accumulate ? field : 0.0) + sum;
    if (threadIdx.x % 2 == 0) total.count = (accumulate ? total.count : 0.0) + count;
}
