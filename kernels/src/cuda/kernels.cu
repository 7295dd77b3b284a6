// troupe's own CUDA kernels, compiled by NVRTC at start-up for the card in hand.
//
// Each thread writes only its own outputs: there is no shared memory, barrier or atomic. So results
// repeat, and the test double, which runs threads one after another, can vouch for them.

typedef long long Count;

struct Matrix {
    float *start;
    Count rows, cols, stride;
    __device__ float &at(Count row, Count col) const { return start[row * stride + col]; }
};

struct Window {
    Count height, width, channels, size, stride, out_height, out_width;
};

struct AdamStep {
    float gradient_scale, beta1, beta2, rate, root_correction, epsilon;
};

enum { IDENTITY, TANH, RELU };

__device__ Count thread_number() { return (Count)blockIdx.x * blockDim.x + threadIdx.x; }

__device__ float sigmoid(float x) { return 0.5f * tanhf(0.5f * x) + 0.5f; }

// Gives this thread one element of a matrix of that size, or ends it.
#define ELEMENT(rows, cols)                                       \
    if (thread_number() >= (rows) * (cols)) return;               \
    const Count row = thread_number() / (cols), col = thread_number() % (cols)

extern "C" __global__ void copy_rows(Matrix from, Matrix scale, Matrix to) {
    ELEMENT(to.rows, to.cols);
    to.at(row, col) = from.at(row, col) * (scale.start ? scale.at(row, 0) : 1.0f);
}

extern "C" __global__ void gather(Matrix from, const unsigned *rows, Matrix to) {
    ELEMENT(to.rows, to.cols);
    to.at(row, col) = from.at(rows[row], col);
}

// `summed` is 0 for a layer with no inputs, whose `y` holds nothing yet.
extern "C" __global__ void activate(Matrix y, const float *bias, int summed, int activation) {
    ELEMENT(y.rows, y.cols);
    const float x = (summed ? y.at(row, col) : 0.0f) + bias[col];
    y.at(row, col) = activation == TANH ? tanhf(x) : activation == RELU && x < 0.0f ? 0.0f : x;
}

extern "C" __global__ void derive(Matrix outputs, int activation, Matrix gradient) {
    ELEMENT(gradient.rows, gradient.cols);
    const float y = outputs.at(row, col);
    if (activation == TANH) gradient.at(row, col) *= 1.0f - y * y;
    if (activation == RELU && !(y > 0.0f)) gradient.at(row, col) = 0.0f;
}

// Where element `col` of the patch in `row` lies in its image.
__device__ Count source(const Window &w, Count row, Count col) {
    const Count position = row % (w.out_height * w.out_width), line = w.size * w.channels;
    const Count y = position / w.out_width * w.stride + col / line, x = position % w.out_width * w.stride;
    return (y * w.width + x) * w.channels + col % line;
}

extern "C" __global__ void cut_maps(Window w, Matrix maps, Matrix patches) {
    ELEMENT(patches.rows, patches.cols);
    patches.at(row, col) = maps.at(row / (w.out_height * w.out_width), source(w, row, col));
}

extern "C" __global__ void cut_frames(Window w, const unsigned char *frames, Count stride, const unsigned *rows,
                                      float scale, Matrix patches) {
    ELEMENT(patches.rows, patches.cols);
    const Count frame = rows[row / (w.out_height * w.out_width)];
    patches.at(row, col) = frames[frame * stride + source(w, row, col)] * scale;
}

extern "C" __global__ void unpatch(Window w, Matrix patches, Matrix maps, Matrix gradient) {
    ELEMENT(gradient.rows, gradient.cols);
    const Count channel = col % w.channels, x = col / w.channels % w.width, y = col / w.channels / w.width;
    float sum = 0.0f;
    for (Count down = y % w.stride; down < w.size && down <= y; down += w.stride)
        for (Count across = x % w.stride; across < w.size && across <= x; across += w.stride) {
            const Count out_y = (y - down) / w.stride, out_x = (x - across) / w.stride;
            if (out_y < w.out_height && out_x < w.out_width)
                sum += patches.at((row * w.out_height + out_y) * w.out_width + out_x,
                                  (down * w.size + across) * w.channels + channel);
        }
    gradient.at(row, col) = maps.at(row, col) > 0.0f ? sum : 0.0f;
}

#define GATE(n) gates.at(row, (n) * size + col)
#define FROM_STATE(n) from_state.at(row, (n) * size + col)

extern "C" __global__ void lstm(Count size, Matrix gates, Matrix from_state, Matrix state, Matrix next) {
    ELEMENT(state.rows, size);
    const float i = GATE(0) = sigmoid(GATE(0) + FROM_STATE(0)), f = GATE(1) = sigmoid(GATE(1) + FROM_STATE(1));
    const float g = GATE(2) = tanhf(GATE(2) + FROM_STATE(2)), o = GATE(3) = sigmoid(GATE(3) + FROM_STATE(3));
    const float cell = next.at(row, size + col) = f * state.at(row, size + col) + i * g;
    next.at(row, col) = o * tanhf(cell);
}

extern "C" __global__ void lstm_gradient(Count size, Matrix gates, Matrix from_state, Matrix state, Matrix output,
                                         Matrix keep, Matrix carried) {
    ELEMENT(state.rows, size);
    const float i = GATE(0), f = GATE(1), g = GATE(2), o = GATE(3), cell = state.at(row, size + col);
    const float squashed = tanhf(f * cell + i * g);
    const float dh = carried.at(row, col) * keep.at(row, 0) + output.at(row, col);
    const float dc = carried.at(row, size + col) * keep.at(row, 0) + dh * o * (1.0f - squashed * squashed);
    FROM_STATE(0) = GATE(0) = dc * g * i * (1.0f - i);
    FROM_STATE(1) = GATE(1) = dc * cell * f * (1.0f - f);
    FROM_STATE(2) = GATE(2) = dc * i * (1.0f - g * g);
    FROM_STATE(3) = GATE(3) = dh * squashed * o * (1.0f - o);
    carried.at(row, col) = 0.0f;
    carried.at(row, size + col) = dc * f;
}

extern "C" __global__ void gru(Count size, Matrix gates, Matrix from_state, Matrix state, Matrix next) {
    ELEMENT(state.rows, size);
    const float r = GATE(0) = sigmoid(GATE(0) + FROM_STATE(0)), z = GATE(1) = sigmoid(GATE(1) + FROM_STATE(1));
    const float n = GATE(2) = tanhf(GATE(2) + r * FROM_STATE(2));
    next.at(row, col) = n + z * (state.at(row, col) - n);
}

extern "C" __global__ void gru_gradient(Count size, Matrix gates, Matrix from_state, Matrix state, Matrix output,
                                        Matrix keep, Matrix carried) {
    ELEMENT(state.rows, size);
    const float r = GATE(0), z = GATE(1), n = GATE(2), recalled = FROM_STATE(2);
    const float dh = carried.at(row, col) * keep.at(row, 0) + output.at(row, col);
    const float dn = dh * (1.0f - z) * (1.0f - n * n);
    FROM_STATE(0) = GATE(0) = dn * recalled * r * (1.0f - r);
    FROM_STATE(1) = GATE(1) = dh * (state.at(row, col) - n) * z * (1.0f - z);
    GATE(2) = dn;
    FROM_STATE(2) = dn * r;
    carried.at(row, col) = dh * z;
}

extern "C" __global__ void add(Count len, const float *part, float *total) {
    const Count i = thread_number();
    if (i < len) total[i] += part[i];
}

// The first of two passes; the host adds up `sums`.
extern "C" __global__ void sum_squares(Count len, const float *values, Count parts, double *sums) {
    const Count part = thread_number();
    if (part >= parts) return;
    double sum = 0.0;
    for (Count i = part; i < len; i += parts) sum += (double)values[i] * values[i];
    sums[part] = sum;
}

extern "C" __global__ void adam(Count len, AdamStep step, const float *gradient, float *first, float *second,
                                float *parameters) {
    const Count i = thread_number();
    if (i >= len) return;
    const float g = gradient[i] * step.gradient_scale;
    const float m = first[i] = step.beta1 * first[i] + (1.0f - step.beta1) * g;
    const float v = second[i] = step.beta2 * second[i] + (1.0f - step.beta2) * g * g;
    parameters[i] -= step.rate * m / (sqrtf(v) * step.root_correction + step.epsilon);
}
