/* NVIDIA's driver API. Names, layouts and values are those of cuda.h. Kernels live in each device's
 * primary context, which the CUDA runtime uses too, and which its green contexts share. */

enum {
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    CU_DEV_RESOURCE_TYPE_SM = 1,
    CUDA_ERROR_INVALID_CLUSTER_SIZE = 912,
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14,
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    CU_TENSOR_MAP_INTERLEAVE_NONE = 0,
    CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
    CU_TENSOR_MAP_L2_PROMOTION_L2_256B = 3,
    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0 /* Fills with zeros; the alternative is NaN. */
};
enum { PORTABLE_CLUSTER_SIZE = 8 };
enum { LAST_DEFAULT_STREAM = 2 }; /* NULL, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD come first. */

/* On Blackwell the driver may set bit 85 of a small view's tensor map, and the card then makes
 * stray accesses. Clearing it is NVIDIA's remedy, for Blackwell's layout only (the known issues of
 * driver 595.71.05). Later drivers have the fault too (triton-lang/triton, pull request 11011). */
enum { FIRST_BLACKWELL_MAJOR = 10, LAST_BLACKWELL_MAJOR = 12 };
enum { SMALL_VIEW_BYTES = 128 * 1024, FAULTY_BIT = 85 };

typedef struct {
    int id;
    union {
        unsigned words[16];
        void *aligned;
    } value;
} CUlaunchAttribute;

typedef struct {
    unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
    void *hStream;
    CUlaunchAttribute *attrs;
    unsigned numAttrs;
} CUlaunchConfig;

typedef struct {
    int type;
    unsigned char _internal_padding[92];
    struct {
        unsigned smCount;
    } sm;
    uint64_t rest[5];
} CUdevResource;

#define CUDA_FUNCTIONS(F)                                                            \
    F(int, cuInit, (unsigned))                                                       \
    F(int, cuGetErrorName, (int, const char **))                                     \
    F(int, cuDriverGetVersion, (int *))                                              \
    F(int, cuDeviceGet, (int *, int))                                                \
    F(int, cuDeviceGetAttribute, (int *, int, int))                                  \
    F(int, cuDevicePrimaryCtxRetain, (void **, int))                                 \
    F(int, cuDevicePrimaryCtxRelease_v2, (int))                                      \
    F(int, cuCtxGetCurrent, (void **))                                               \
    F(int, cuCtxGetDevice, (int *))                                                  \
    F(int, cuCtxPushCurrent_v2, (void *))                                            \
    F(int, cuCtxPopCurrent_v2, (void **))                                            \
    F(int, cuThreadExchangeStreamCaptureMode, (int *))                               \
    F(int, cuModuleLoadData, (void **, const void *))                                \
    F(int, cuModuleUnload, (void *))                                                 \
    F(int, cuModuleGetFunction, (void **, void *, const char *))                     \
    F(int, cuFuncSetAttribute, (void *, int, int))                                   \
    F(int, cuOccupancyMaxActiveBlocksPerMultiprocessor, (int *, void *, int, size_t)) \
    F(int, cuOccupancyMaxActiveClusters, (int *, void *, const CUlaunchConfig *))    \
    F(int, cuLaunchKernelEx, (const CUlaunchConfig *, void *, void **, void **))     \
    F(int, cuTensorMapEncodeTiled,                                                   \
      (void *, int, uint32_t, void *, const uint64_t *, const uint64_t *,            \
       const uint32_t *, const uint32_t *, int, int, int, int))

/* These are NULL before CUDA 12.4, which brought green contexts. */
#define GREEN_FUNCTIONS(F)                         \
    F(int, cuStreamGetGreenCtx, (void *, void **)) \
    F(int, cuGreenCtxGetDevResource, (void *, CUdevResource *, int))

typedef struct {
    CUDA_FUNCTIONS(DECLARE)
    GREEN_FUNCTIONS(DECLARE)
    int device;
    bool is_blackwell;
    void *context;
} Cuda;

static Cuda *cuda_of(const Device *device) { return (Cuda *)device->driver; }

static kcc_status cuda_status(const Device *device, const char *call, int status,
                              kcc_error *error) {
    const char *name = NULL;
    if (status == 0) return KCC_OK;
    cuda_of(device)->cuGetErrorName(status, &name);
    return driver_failed(error, call, name, status);
}

#define CUDA(name, ...) cuda_status(device, #name, cuda_of(device)->name(__VA_ARGS__), error)

static kcc_status cuda_connect(Device *device, kcc_error *error) {
    Cuda *driver = cuda_of(device);
    int major = 0, minor = 0;
    void *library = dlopen("libcuda.so.1", RTLD_NOW); /* Never closed: it starts threads. */
    if (!library) return fail(error, KCC_ERROR_NO_DRIVER, "%s; install NVIDIA's driver", dlerror());
    CUDA_FUNCTIONS(RESOLVE)
    GREEN_FUNCTIONS(RESOLVE_IF_THERE)
    TRY(CUDA(cuInit, 0));
    TRY(CUDA(cuDeviceGet, &driver->device, device->ordinal));
    const int id = driver->device;
    TRY(CUDA(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, id));
    TRY(CUDA(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, id));
    TRY(CUDA(cuDeviceGetAttribute, &device->shared_bytes,
             CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, id));
    device->capability = 10 * major + minor;
    driver->is_blackwell = FIRST_BLACKWELL_MAJOR <= major && major <= LAST_BLACKWELL_MAJOR;
    /* Architecture-specific targets, which run on that one capability, begin with sm_90a. */
    snprintf(device->target, sizeof device->target, "sm_%d%d%s", major, minor,
             major >= 9 ? "a" : "");
    return CUDA(cuDeviceGetAttribute, &device->units, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, id);
}

static kcc_status cuda_retain(Device *device, kcc_error *error) {
    return CUDA(cuDevicePrimaryCtxRetain, &cuda_of(device)->context, cuda_of(device)->device);
}

static void cuda_release(Device *device) {
    Cuda *driver = cuda_of(device);
    if (driver->context) driver->cuDevicePrimaryCtxRelease_v2(driver->device);
}

/* The driver keeps a stack of contexts, so `previous` is only whether to pop one, or NONE. */
static kcc_status cuda_enter(const Device *device, int *previous, kcc_error *error) {
    const Cuda *driver = cuda_of(device);
    void *current = NULL;
    *previous = NONE;
    if (driver->cuCtxGetCurrent(&current) == 0 && current == driver->context) return KCC_OK;
    *previous = true;
    return CUDA(cuCtxPushCurrent_v2, driver->context);
}

static void cuda_leave(const Device *device, int previous) {
    void *context;
    if (previous != NONE) cuda_of(device)->cuCtxPopCurrent_v2(&context);
}

/* NULL if it has none. If the stream is not valid, the launch will say so. */
static void *cuda_green_context(const Cuda *driver, void *stream) {
    void *green = NULL;
    if (!driver->cuStreamGetGreenCtx || driver->cuStreamGetGreenCtx(stream, &green)) return NULL;
    return green;
}

static kcc_status cuda_enter_partition(const Device *device, Partition *partition, int *previous,
                                       kcc_error *error) {
    const Cuda *driver = cuda_of(device);
    const bool is_default = (uintptr_t)partition->stream <= LAST_DEFAULT_STREAM;
    /* A default stream is the current context's, which must stay if it is one of this device's. */
    void *green = is_default ? cuda_green_context(driver, partition->stream) : NULL;
    int owner = NONE;
    *previous = NONE;
    if (!green || driver->cuCtxGetDevice(&owner) || owner != driver->device) {
        TRY(cuda_enter(device, previous, error));
        green = is_default ? NULL : cuda_green_context(driver, partition->stream);
    }
    if (!green) return KCC_OK;
    CUdevResource resource = {0, {0}, {0}, {0}};
    const kcc_status status =
        CUDA(cuGreenCtxGetDevResource, green, &resource, CU_DEV_RESOURCE_TYPE_SM);
    partition->units = (int)resource.sm.smCount;
    if (status) cuda_leave(device, *previous);
    return status;
}

static kcc_status cuda_exchange_capture_mode(const Device *device, int *mode, kcc_error *error) {
    return CUDA(cuThreadExchangeStreamCaptureMode, mode);
}

static kcc_status cuda_load(const Device *device, const Program *program, void **module,
                            kcc_error *error) {
    return CUDA(cuModuleLoadData, module, program->image);
}

static void cuda_explain(const Device *device, const Program *program, kcc_error *error) {
    const int ptxas = program->ptxas_version;
    int driver = 0;
    if (cuda_of(device)->cuDriverGetVersion(&driver) || driver >= ptxas) return;
    say(error, ". It was assembled by ptxas %d.%d, and the driver is for CUDA %d.%d; ",
        ptxas / 1000, ptxas % 1000 / 10, driver / 1000, driver % 1000 / 10);
    say(error, "upgrade the driver%s", ptxas == 13000 ? " to 580 or later" : "");
    if (driver / 1000 == 12 && ptxas / 1000 > 12)
        say(error, ", or compile with ptxas 12.9: put that on PATH, and install kcc without its "
                   "`cuda` extra");
}

static void cuda_unload(const Device *device, void *module) {
    cuda_of(device)->cuModuleUnload(module);
}

static CUlaunchConfig cuda_config(const Kernel *kernel, const unsigned *grid, void *stream,
                                  CUlaunchAttribute *attribute) {
    const CUlaunchConfig config = {
        grid[0], grid[1], grid[2], (unsigned)kernel->threads, 1, 1,
        (unsigned)kernel->dynamic_shared_bytes, stream, attribute, attribute != NULL};
    return config;
}

/* Only the driver knows which SMs can form a cluster. It counts those of the stream's green context
 * (CUDA's programming guide, "Green Contexts"). */
static kcc_status cuda_count_resident(const Device *device, const Partition *partition,
                                      const Kernel *kernel, const Function *function,
                                      int64_t *resident, kcc_error *error) {
    int clusters = 0;
    *resident = (int64_t)function->per_unit * partition->units;
    if (kernel->cluster_size == 1) return KCC_OK;
    CUlaunchAttribute cluster = {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                 {{(unsigned)kernel->cluster_size, 1, 1}}};
    const CUlaunchConfig config =
        cuda_config(kernel, cluster.value.words, partition->stream, &cluster);
    const int status =
        cuda_of(device)->cuOccupancyMaxActiveClusters(&clusters, function->handle, &config);
    *resident = status ? 0 : (int64_t)clusters * kernel->cluster_size;
    if (status == CUDA_ERROR_INVALID_CLUSTER_SIZE) return KCC_OK;
    return cuda_status(device, "cuOccupancyMaxActiveClusters", status, error);
}

static kcc_status cuda_find(const Device *device, void *module, const Kernel *kernel,
                            Function *function, kcc_error *error) {
    const int shared_bytes = kernel->dynamic_shared_bytes;
    const Partition whole = {NULL, device->units};
    TRY(CUDA(cuModuleGetFunction, &function->handle, module, kernel->symbol));
    void *found = function->handle;
    TRY(CUDA(cuFuncSetAttribute, found, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
             shared_bytes));
    if (kernel->cluster_size > PORTABLE_CLUSTER_SIZE)
        TRY(CUDA(cuFuncSetAttribute, found, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                 1));
    if (kernel->cluster_size == 1)
        TRY(CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &function->per_unit, found,
                 kernel->threads, (size_t)shared_bytes));
    return cuda_count_resident(device, &whole, kernel, function, &function->resident, error);
}

/* No factor need be larger, and so no product overflows. */
static uint64_t at_most_small(uint64_t value) {
    return value < 2 * SMALL_VIEW_BYTES ? value : 2 * SMALL_VIEW_BYTES;
}

static bool is_small(const TiledView *view) {
    const uint64_t row_bits = at_most_small(view->extents[0]) * (uint64_t)view->map->element_bits;
    uint64_t span_bytes = (row_bits + 7) / 8;
    for (int axis = 1; axis < view->map->rank; axis++)
        span_bytes +=
            at_most_small(view->extents[axis] - 1) * at_most_small(view->strides_bytes[axis - 1]);
    return span_bytes < SMALL_VIEW_BYTES;
}

static kcc_status cuda_encode(const Device *device, const TiledView *view, void *encoded,
                              kcc_error *error) {
    static const uint32_t steps[MAX_MAP_RANK] = {1, 1, 1, 1, 1};
    const TensorMap *map = view->map;
    TRY(CUDA(cuTensorMapEncodeTiled, encoded, map->data_type, (uint32_t)map->rank,
             (void *)(uintptr_t)view->address, view->extents, view->strides_bytes, view->box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, map->swizzle,
             view->fetches_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                 : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    if (cuda_of(device)->is_blackwell && is_small(view))
        ((unsigned char *)encoded)[FAULTY_BIT / 8] &= (unsigned char)~(1u << FAULTY_BIT % 8);
    return KCC_OK;
}

/* A launch need not give the cluster's size, since the kernel's code requires one. */
static kcc_status cuda_launch(const Device *device, const Kernel *kernel, void *function,
                              const unsigned *grid, void **arguments, void *stream,
                              kcc_error *error) {
    CUlaunchAttribute early = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {{1}}};
    const CUlaunchConfig config =
        cuda_config(kernel, grid, stream, kernel->starts_early ? &early : NULL);
    return CUDA(cuLaunchKernelEx, &config, function, arguments, NULL);
}

static const Vendor cuda_vendor = {
    sizeof(Cuda), cuda_connect, cuda_retain, cuda_release, cuda_enter, cuda_enter_partition,
    cuda_leave, cuda_exchange_capture_mode, cuda_load, cuda_unload, cuda_explain, cuda_find,
    cuda_count_resident, cuda_encode, cuda_launch};
