// What the printed kernels of row maths call.

// A value too wide for registers, in memory as `[column][row]`.
struct Wide {
    float *start;
    Count rows;
    __device__ float &operator[](unsigned column) const { return start[column * rows]; }
};

__device__ inline float Negate(float x) { return -x; }
__device__ inline float Exp(float x) { return x < -60.0f ? 0.0f : expf(x); }
__device__ inline float Ln(float x) { return logf(x); }
__device__ inline float Sqrt(float x) { return sqrtf(x); }
__device__ inline float Tanh(float x) { return tanhf(x); }
__device__ inline float Add(float a, float b) { return a + b; }
__device__ inline float Subtract(float a, float b) { return a - b; }
// The compiler may not merge this with a sum, as it might in one kernel and not in another.
__device__ inline float Multiply(float a, float b) { return __fmul_rn(a, b); }
__device__ inline float Divide(float a, float b) { return a / b; }
__device__ inline float Min(float a, float b) { return a > b ? b : a; }
__device__ inline float Max(float a, float b) { return a < b ? b : a; }
__device__ inline float Less(float a, float b) { return a < b; }
__device__ inline float Equal(float a, float b) { return a == b; }

template <unsigned ROWS, unsigned COLUMNS> __device__ unsigned Transposed(unsigned column) {
    const unsigned inside = column % (ROWS * COLUMNS);
    return column - inside + inside % ROWS * COLUMNS + inside / ROWS;
}

__device__ inline float Mean(const Totals &all) { return all.sum / all.count; }
__device__ inline float Norm(const Totals &all) { return sqrt(all.squares); }
__device__ inline float Variance(const Totals &all) {
    const double mean = all.sum / all.count, variance = all.squares / all.count - mean * mean;
    return variance < 0.0 ? 0.0 : variance;
}

template <class Element> __device__ float look(Words table, float row, Count width, unsigned column) {
    return ((const Element *)table.start)[below(__float_as_uint(row) * width + column, table.len * 4 / sizeof(Element))];
}
