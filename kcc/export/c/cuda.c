/* NVIDIA's driver API. Names, layouts and values are those of cuda.h. Kernels live in each device's
 * primary context, which the CUDA runtime uses too. */

enum {
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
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

#define CUDA_FUNCTIONS(F)                                                            \
    F(int, cuInit, (unsigned))                                                       \
    F(int, cuGetErrorName, (int, const char **))                                     \
    F(int, cuDeviceGet, (int *, int))                                                \
    F(int, cuDeviceGetAttribute, (int *, int, int))                                  \
    F(int, cuDevicePrimaryCtxRetain, (void **, int))                                 \
    F(int, cuDevicePrimaryCtxRelease_v2, (int))                                      \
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

typedef struct {
    CUDA_FUNCTIONS(DECLARE)
    int device;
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
    TRY(CUDA(cuInit, 0));
    TRY(CUDA(cuDeviceGet, &driver->device, device->ordinal));
    const int id = driver->device;
    TRY(CUDA(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, id));
    TRY(CUDA(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, id));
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

static kcc_status cuda_enter(const Device *device, int *previous, kcc_error *error) {
    *previous = NONE; /* The driver keeps a stack. */
    return CUDA(cuCtxPushCurrent_v2, cuda_of(device)->context);
}

static void cuda_leave(const Device *device, int previous) {
    void *context;
    (void)previous;
    cuda_of(device)->cuCtxPopCurrent_v2(&context);
}

static kcc_status cuda_exchange_capture_mode(const Device *device, int *mode, kcc_error *error) {
    return CUDA(cuThreadExchangeStreamCaptureMode, mode);
}

static kcc_status cuda_load(const Device *device, const void *image, void **module,
                            kcc_error *error) {
    return CUDA(cuModuleLoadData, module, image);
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

static kcc_status cuda_find(const Device *device, void *module, const Kernel *kernel,
                            Function *function, kcc_error *error) {
    const int shared_bytes = kernel->dynamic_shared_bytes;
    int count = 0;
    TRY(CUDA(cuModuleGetFunction, &function->handle, module, kernel->symbol));
    void *found = function->handle;
    TRY(CUDA(cuFuncSetAttribute, found, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
             shared_bytes));
    if (kernel->cluster_size > PORTABLE_CLUSTER_SIZE)
        TRY(CUDA(cuFuncSetAttribute, found, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                 1));
    if (kernel->cluster_size > 1) {
        CUlaunchAttribute cluster = {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                     {{(unsigned)kernel->cluster_size, 1, 1}}};
        const CUlaunchConfig config = cuda_config(kernel, cluster.value.words, NULL, &cluster);
        TRY(CUDA(cuOccupancyMaxActiveClusters, &count, found, &config));
        function->resident = (int64_t)count * kernel->cluster_size;
    } else {
        TRY(CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &count, found, kernel->threads,
                 (size_t)shared_bytes));
        function->resident = (int64_t)count * device->units;
    }
    return KCC_OK;
}

static kcc_status cuda_encode(const Device *device, const TiledView *view, void *encoded,
                              kcc_error *error) {
    static const uint32_t steps[MAX_MAP_RANK] = {1, 1, 1, 1, 1};
    const TensorMap *map = view->map;
    return CUDA(cuTensorMapEncodeTiled, encoded, map->data_type, (uint32_t)map->rank,
                (void *)(uintptr_t)view->address, view->extents, view->strides_bytes, map->box,
                steps, CU_TENSOR_MAP_INTERLEAVE_NONE, map->swizzle,
                view->fetches_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                    : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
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
    sizeof(Cuda), cuda_connect, cuda_retain, cuda_release, cuda_enter, cuda_leave,
    cuda_exchange_capture_mode, cuda_load, cuda_unload, cuda_find, cuda_encode, cuda_launch};
