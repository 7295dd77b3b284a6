// What a compiled module and the double know of each other.
struct Index {
    unsigned x, y, z;
};

struct Runtime {
    Index thread, block, block_size, grid_size;
    void (*barrier)();
    void (*trap)();
};

struct Kernel {
    // Runs one thread of it.
    void (*run)(void *const *arguments);
    // The size of each parameter, and then 0.
    const unsigned *sizes;
};
