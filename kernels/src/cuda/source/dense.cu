// Dense layers. A small one is a single kernel for each of its three products, as a launch costs more than its
// arithmetic. A large one goes to cuBLAS, and only its ends are here.

extern "C" __global__ void dense(Matrix x, Matrix weight, const float *bias, int activation, Matrix y) {
    float sums[EACH] = {};
    multiply<true, true>(own_grid(), [&](unsigned row, unsigned k) { return row < y.rows ? x.at(row, k) : 0.0f; },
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
    multiply<true, false>(own_grid(), [&](unsigned row, unsigned k) { return row < dx.rows ? dy.at(row, k) : 0.0f; },
                          [&](unsigned col, unsigned k) { return col < dx.cols ? weight.at(k, col) : 0.0f; },
                          0, dy.cols, sums);
    for (unsigned i = 0; i < EACH; i++) {
        const unsigned row = blockIdx.x * TILE + TILE_ROW(i), col = blockIdx.y * TILE + TILE_COL;
        if (row < dx.rows && col < dx.cols) finish_input_gradient(sums[i], accumulate, activation, x, dx, row, col);
    }
}

extern "C" __global__ void dense_weight_gradient(Matrix x, Matrix dy, Matrix weight, float *bias, Workspace workspace) {
    add_weight_gradient(own_grid(), x, dy, weight, bias, workspace);
}

extern "C" __global__ void bias_gradient(Matrix dy, float *bias, Workspace workspace) {
    add_bias_gradient(own_grid(), dy, bias, workspace);
}

extern "C" __global__ void activate(const float *bias, int activation, Matrix y) {
    ELEMENT(y.rows, y.cols);
    y.at(row, col) = activated(activation, y.at(row, col) + bias[col]);
}

extern "C" __global__ void derive(int activation, Matrix y, Matrix dy, Matrix dx) {
    ELEMENT(dx.rows, dx.cols);
    dx.at(row, col) = derived(activation, y.at(row, col), dy.at(row, col));
}
