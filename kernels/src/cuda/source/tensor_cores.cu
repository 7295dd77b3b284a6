// A product on tensor cores in TF32, whose factors come from functions and need not exist as matrices.
//
// A factor has a line for each row or column of the result, and a term for each step of the sum. Each warp takes 32 lines
// of both factors.

struct alignas(16) Quad {
    float at[4];
};

// Terms between two barriers.
constexpr unsigned STEP = 16;

__device__ inline unsigned lesser(unsigned a, unsigned b) { return a < b ? a : b; }

__device__ inline float tf32(float x) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return __uint_as_float(bits);
}

// One step of a factor, on its way through shared memory. `read(line, term)` gives four neighbouring terms if
// ALONG_TERMS, and else four neighbouring lines.
//
// A thread ends with four lines of four terms. They lie so that it takes them in four loads, with no bank conflict.
template <unsigned LINES, bool ALONG_TERMS> struct Factor {
    static constexpr unsigned QUADS = LINES * STEP / 4, HELD = (QUADS + BLOCK - 1) / BLOCK, ACROSS = LINES / 4;
    static constexpr unsigned ROOM = ALONG_TERMS ? QUADS : STEP * (ACROSS + 2);
    Quad held[HELD];

    // Lines past the last repeat it, and terms past the last are 0. The count that quads run along is a multiple of four.
    template <class Read> __device__ void fetch(Read &read, unsigned first_line, unsigned lines, unsigned first, unsigned end) {
#pragma unroll
        for (unsigned i = 0; i < HELD; i++) {
            const unsigned quad = (threadIdx.x + i * BLOCK) % QUADS, slot = quad / 4;
            const unsigned line = first_line + (ALONG_TERMS ? slot / 32 * 32 + slot % 8 * 4 + slot % 32 / 8 : quad % ACROSS * 4);
            const unsigned term = first + (ALONG_TERMS ? quad % 4 * 4 : quad / ACROSS);
            held[i] = read(lesser(line, lines - (ALONG_TERMS ? 1 : 4)), lesser(term, end - (ALONG_TERMS ? 4 : 1)));
            if (term >= end) held[i] = {};
        }
    }

    __device__ void store(Quad *room) const {
#pragma unroll
        for (unsigned i = 0; i < HELD; i++) {
            const unsigned quad = threadIdx.x + i * BLOCK, term = quad / ACROSS;
            const Quad rounded = {tf32(held[i].at[0]), tf32(held[i].at[1]), tf32(held[i].at[2]), tf32(held[i].at[3])};
            if (quad < QUADS) room[ALONG_TERMS ? quad : (term % 4 * 4 + term / 4) * (ACROSS + 2) + quad % ACROSS] = rounded;
        }
    }

    __device__ static void load(const Quad *room, unsigned warp_line, unsigned (&by_line)[4][4]) {
        const unsigned group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            const Quad quad = room[ALONG_TERMS ? (warp_line + 8 * i + group) * 4 + member
                                               : (4 * i + member) * (ACROSS + 2) + warp_line / 4 + group];
#pragma unroll
            for (unsigned j = 0; j < 4; j++) (ALONG_TERMS ? by_line[i][j] : by_line[j][i]) = __float_as_uint(quad.at[j]);
        }
    }
};

// Sums the terms `first..end` of this block's tile, and calls `finish(row, col, quad)` for each four columns in it.
// `convolution.rs` has the same shape of tile.
template <unsigned COLS, bool LEFT_ALONG, bool RIGHT_ALONG, class Left, class Right, class Finish>
__device__ void tile_product(unsigned rows, Left &read_left, Right &read_right, unsigned first, unsigned end, Finish finish) {
    constexpr unsigned WIDTH = COLS > 32 ? 64 : 32, HEIGHT = 32 * BLOCK / WIDTH;
    Factor<HEIGHT, LEFT_ALONG> left;
    Factor<WIDTH, RIGHT_ALONG> right;
    // One step is fetched while the last is multiplied, so each factor has room for two.
    __shared__ Quad left_room[2][decltype(left)::ROOM], right_room[2][decltype(right)::ROOM];
    const unsigned warp = threadIdx.x / 32, warp_row = warp / (WIDTH / 32) * 32, warp_col = warp % (WIDTH / 32) * 32;
    const auto fetch = [&](unsigned term) {
        left.fetch(read_left, blockIdx.x * HEIGHT, rows, term, end);
        right.fetch(read_right, blockIdx.y * WIDTH, COLS, term, end);
    };
    Quad sums[4][2] = {};
    fetch(first);
#pragma unroll 1
    for (unsigned term = first, side = 0; term < end; term += STEP, side ^= 1) {
        left.store(left_room[side]), right.store(right_room[side]);
        __syncthreads();
        fetch(term + STEP);
        unsigned a[4][4], b[4][4];
        left.load(left_room[side], warp_row, a), right.load(right_room[side], warp_col, b);
#pragma unroll
        for (unsigned part = 0; part < 16; part++) {
            const unsigned k = part / 8 * 2, i = part / 4 % 2 * 2, n = part % 4;
            asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                : "+f"(sums[i][0].at[n]), "+f"(sums[i][1].at[n]), "+f"(sums[i + 1][0].at[n]), "+f"(sums[i + 1][1].at[n])
                : "r"(a[i][k]), "r"(a[i + 1][k]), "r"(a[i][k + 1]), "r"(a[i + 1][k + 1]), "r"(b[n][k]), "r"(b[n][k + 1]));
        }
    }
#pragma unroll
    for (unsigned part = 0; part < 8; part++) {
        const unsigned row = blockIdx.x * HEIGHT + warp_row + threadIdx.x % 32 / 4 * 4 + part / 2;
        const unsigned col = blockIdx.y * WIDTH + warp_col + threadIdx.x % 4 * 8 + part % 2 * 4;
        if (row < rows && col < COLS) finish(row, col, sums[part / 2][part % 2]);
    }
}
