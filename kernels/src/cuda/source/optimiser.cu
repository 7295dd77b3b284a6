// Passes over all parameters.

struct AdamStep {
    float is_taken, gradient_scale, beta1, beta2, rate, root_correction, epsilon, decay;
};

extern "C" __global__ void sum_squares(Words values, Totals *totals, Workspace workspace) {
    double own[2] = {};
    for (unsigned i = thread_number(); i < values.len; i += gridDim.x * BLOCK)
        own[1] += (double)values.start[i] * values.start[i];
    summarise(own_grid(), own, workspace, totals, false, values.len);
}

extern "C" __global__ void adam(const AdamStep *settings, const float *gradient, float *first, float *second,
                                Words parameters) {
    const AdamStep step = *settings;
    const unsigned i = thread_number();
    if (i >= parameters.len || step.is_taken == 0.0f) return;
    const float g = gradient[i] * step.gradient_scale;
    const float m = first[i] = step.beta1 * first[i] + (1.0f - step.beta1) * g;
    const float v = second[i] = step.beta2 * second[i] + (1.0f - step.beta2) * g * g;
    parameters.start[i] = step.decay * parameters.start[i] - step.rate * m / (sqrtf(v) * step.root_correction + step.epsilon);
}

// The next four are Muon's, around cuBLAS's products. `optimisers.rs` describes it.
extern "C" __global__ void nesterov(const AdamStep *settings, const float *gradient, float *momentum, Words x) {
    const AdamStep step = *settings;
    const unsigned i = thread_number();
    if (i >= x.len || step.is_taken == 0.0f) return;
    const float g = (1.0f - step.beta1) * step.gradient_scale * gradient[i];
    x.start[i] = step.beta1 * (momentum[i] = step.beta1 * momentum[i] + g) + g;
}

extern "C" __global__ void normalise(const Totals *totals, float least, Words x) {
    const unsigned i = thread_number();
    if (i < x.len) x.start[i] /= fmaxf(sqrt(totals->squares), least);
}

// `factor` comes as the square of `gram`.
extern "C" __global__ void newton_schulz(float a, float b, float c, Matrix gram, Matrix factor) {
    ELEMENT(factor.rows, factor.cols);
    factor.at(row, col) = (row == col ? a : 0.0f) + b * gram.at(row, col) + c * factor.at(row, col);
}

extern "C" __global__ void muon(const AdamStep *settings, float rate_factor, const float *x, Words weights) {
    const AdamStep step = *settings;
    const unsigned i = thread_number();
    if (i < weights.len && step.is_taken != 0.0f) weights.start[i] = step.decay * weights.start[i] - step.rate * rate_factor * x[i];
}

extern "C" __global__ void blend(float share, const float *from, Words to) {
    const unsigned i = thread_number();
    if (i < to.len) to.start[i] = (1.0f - share) * to.start[i] + share * from[i];
}
