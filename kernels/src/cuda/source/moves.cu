// Moving, listing and shuffling rows.

struct Delivery {
    const char *from;
    char *to;
    Count bytes;
};

struct alignas(16) Quad {
    unsigned words[4];
};

template <class Piece> __device__ void deliver(const Delivery &delivery) {
    for (Count i = thread_number(); i < delivery.bytes / sizeof(Piece); i += gridDim.x * BLOCK)
        ((Piece *)delivery.to)[i] = ((const Piece *)delivery.from)[i];
}

extern "C" __global__ void unpack(const Delivery *deliveries) {
    const Delivery delivery = deliveries[blockIdx.y];
    const Count all = (Count)delivery.from | (Count)delivery.to | delivery.bytes;
    all % 16 == 0 ? deliver<Quad>(delivery) : all % 4 == 0 ? deliver<unsigned>(delivery) : deliver<char>(delivery);
}

extern "C" __global__ void copy_rows(Matrix from, Matrix to) {
    ELEMENT(to.rows, to.cols);
    to.at(row, col) = from.at(row, col);
}

extern "C" __global__ void gather(Matrix from, Matrix rows, Matrix means, Matrix scales, Words choice, float clip,
                                  Matrix to) {
    ELEMENT(to.rows, to.cols);
    to.at(row, col) = gathered(from, rows, means, scales, choice, clip, row, col);
}

extern "C" __global__ void count_rows(unsigned first, Words rows) {
    if (thread_number() < rows.len) rows.start[thread_number()] = __uint_as_float(first + thread_number());
}

// The rest of this file follows `shuffle.rs`.
struct Cursor {
    unsigned key, total, position, epoch;
};

__device__ inline unsigned scramble(unsigned x) {
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

extern "C" __global__ void draw(Cursor *cursor, unsigned length, Words rows, Workspace workspace) {
    const Cursor now = *cursor;
    if (thread_number() < rows.len) {
        const unsigned position = now.position + thread_number() / length;
        const unsigned start = scramble(now.key ^ scramble(now.epoch + position / now.total));
        unsigned bits = 6, item = position % now.total;
        while (bits < 32 && (now.total - 1) >> bits) bits++;
        do {
            for (unsigned round = 1; round <= 4; round++) {
                const unsigned key = scramble(start + round * 0x9e3779b9u);
                item = (item + key) * (key >> 7 | 1) & ~0u >> (32 - bits);
                item ^= item >> bits / 2;
            }
        } while (item >= now.total);
        rows.start[thread_number()] = __uint_as_float(item * length + thread_number() % length);
    }
    if (is_last(workspace.counters, gridDim.x) && threadIdx.x == 0) {
        const unsigned end = now.position + (unsigned)rows.len / length;
        cursor->position = end % now.total;
        cursor->epoch = now.epoch + end / now.total;
    }
}
