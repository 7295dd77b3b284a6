// Many launches as one. `fusing.rs` lists each one's arguments, as its own kernel has them.

enum { END, GATHER, COPY, DENSE, INPUT_GRADIENT, ACTIVATE, DERIVE, WEIGHT_GRADIENT, BIAS_GRADIENT, SUMMARIES, PROGRAMS };

// Rows that a block takes through all stages, and weights that it holds at a time.
constexpr unsigned BLOCK_ROWS = 8, HELD = 8192;

// Each stage is a word with its kind and its count of arguments, and then three words for each.
struct Stages {
    Count words[500];
};

struct Stage {
    const Stages &all;
    unsigned at;

    __device__ unsigned kind() const { return all.words[at]; }
    __device__ unsigned count() const { return all.words[at] >> 32; }
    __device__ void next() { at += 1 + 3 * count(); }
    __device__ Count word(unsigned argument, unsigned part = 0) const { return all.words[at + 1 + 3 * argument + part]; }
    __device__ float real(unsigned argument) const { return __uint_as_float(word(argument)); }
    __device__ float *start(unsigned argument, unsigned part = 0) const { return (float *)__cvta_global_to_generic(word(argument, part)); }
    __device__ Words words(unsigned argument) const { return {start(argument), word(argument, 1)}; }
    __device__ Workspace workspace(unsigned argument) const { return {start(argument), (unsigned *)start(argument, 1)}; }
    __device__ Matrix matrix(unsigned argument) const {
        return {start(argument), word(argument, 1), (unsigned)word(argument, 2), (unsigned)(word(argument, 2) >> 32)};
    }
};

struct Rows {
    unsigned first, count;

    template <class Value> __device__ void fill(Matrix to, Value value) const {
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < count * to.cols; i += BLOCK)
            to.at(first + i / to.cols, i % to.cols) = value(first + i / to.cols, i % to.cols);
    }
};

// A dense layer's product with its input or, going back, with its gradient. A thread has one of `COLS` columns.
template <unsigned COLS> __device__ void layer_product(const Stage &stage, Rows rows, float *left, float *right) {
    constexpr unsigned DEPTH = HELD / COLS, SUMS = BLOCK_ROWS * COLS / BLOCK;
    const bool is_forward = stage.kind() == DENSE;
    const Matrix from = stage.matrix(0), weight = stage.matrix(1), to = stage.matrix(stage.count() - 1);
    const unsigned own_col = threadIdx.x % COLS, own_row = threadIdx.x / COLS * SUMS;
    for (unsigned col = 0; col < to.cols; col += COLS) {
        const unsigned width = min(COLS, to.cols - col);
        float sums[SUMS] = {};
        for (unsigned start = 0; start < from.cols; start += DEPTH) {
            const unsigned depth = min(DEPTH, from.cols - start), line = is_forward ? depth : width;
            const float *corner = is_forward ? &weight.at(col, start) : &weight.at(start, col);
            const unsigned down = is_forward ? 1 : COLS + 1, across = is_forward ? COLS + 1 : 1;
            if (col + start > 0) __syncthreads();
#pragma unroll 4
            for (unsigned i = threadIdx.x; i < depth * width; i += BLOCK)
                right[i / line * down + i % line * across] = corner[i / line * weight.stride + i % line];
#pragma unroll 1
            for (unsigned i = threadIdx.x; i < BLOCK_ROWS * depth; i += BLOCK)
                left[i / depth * DEPTH + i % depth] = from.at(rows.first + min(i / depth, rows.count - 1), start + i % depth);
            __syncthreads();
            for (unsigned k = 0; k < depth && own_col < width; k++)
                for (unsigned i = 0; i < SUMS; i++) sums[i] += left[(own_row + i) * DEPTH + k] * right[k * (COLS + 1) + own_col];
        }
#pragma unroll
        for (unsigned i = 0; i < SUMS; i++) {
            const unsigned row = rows.first + own_row + i, at = col + own_col;
            if (own_row + i >= rows.count || own_col >= width) continue;
            if (is_forward) to.at(row, at) = activated(stage.word(3), sums[i] + stage.start(2)[at]);
            else finish_input_gradient(sums[i], stage.word(2), stage.word(3), stage.matrix(4), to, row, at);
        }
    }
}

// No row reads another, so a block waits only for its own threads. `program` runs one row of a printed program.
template <class Program> __device__ void run_stages(const Stages &stages, unsigned all_rows, Program program) {
    __shared__ float left[BLOCK_ROWS * HELD / 32], right[HELD / 32 * 33];
    const Rows rows{blockIdx.x * BLOCK_ROWS, min(BLOCK_ROWS, all_rows - blockIdx.x * BLOCK_ROWS)};
    for (Stage stage{stages, 0}; stage.kind() != END; stage.next()) {
        const unsigned kind = stage.kind();
        const Matrix to = stage.matrix(stage.count() - 1);
        if (kind >= PROGRAMS) {
            if (threadIdx.x < rows.count) program(stage, rows.first + threadIdx.x);
        } else if (kind == DENSE || kind == INPUT_GRADIENT) {
            if (to.cols <= 32) layer_product<32>(stage, rows, left, right);
            else if (to.cols <= 128) layer_product<64>(stage, rows, left, right);
            else layer_product<256>(stage, rows, left, right);
        } else
            rows.fill(to, [&](unsigned row, unsigned col) {
                if (kind == COPY) return stage.matrix(0).at(row, col);
                if (kind == ACTIVATE) return activated(stage.word(1), to.at(row, col) + stage.start(0)[col]);
                if (kind == DERIVE) return derived(stage.word(0), stage.matrix(1).at(row, col), stage.matrix(2).at(row, col));
                return gathered(stage.matrix(0), stage.matrix(1), stage.matrix(2), stage.matrix(3), stage.words(4), stage.real(5), row, col);
            });
        __syncthreads();
    }
}

// A pass's sums over rows, side by side. A sum's last argument is its grid, and the one before that its workspace.
__device__ inline void run_sums(const Stages &stages) {
    Stage sum{stages, 0};
    unsigned block = blockIdx.x, width, height, depth;
    for (;; block -= width * height * depth, sum.next()) {
        width = sum.word(sum.count() - 1), height = sum.word(sum.count() - 1, 1), depth = sum.word(sum.count() - 1, 2);
        if (block < width * height * depth) break;
    }
    const Grid grid{block % width, block / width % height, block / width / height, width, height, depth};
    const Workspace workspace = sum.workspace(sum.count() - 2);
    if (sum.kind() == WEIGHT_GRADIENT) return add_weight_gradient(grid, sum.matrix(0), sum.matrix(1), sum.matrix(2), sum.start(3), workspace);
    if (sum.kind() == BIAS_GRADIENT) return add_bias_gradient(grid, sum.matrix(0), sum.start(1), workspace);
    // The values that a program has left, one summary after another.
    const unsigned rows = sum.word(1), row = grid.x * BLOCK + threadIdx.x;
    const double value = row < rows ? sum.start(0)[grid.y * rows + row] : 0.0f;
    double own[2] = {value, value * value};
    const Workspace part{(double *)workspace.partials + 2 * grid.y * width, workspace.counters + grid.y};
    summarise(grid, own, part, (Totals *)sum.start(3) + grid.y, sum.word(2), rows);
}
