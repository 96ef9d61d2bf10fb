/* What the loader needs from CUDA or HIP. It opens the library as it runs, so a program builds on a
 * machine with no driver, and one program may serve both vendors. */

enum { CAPTURE_MODE_RELAXED = 2 }; /* In both CUstreamCaptureMode and hipStreamCaptureMode. */
enum { TENSOR_MAP_BYTES = 128 };   /* Also its alignment. */

typedef struct Vendor Vendor;

typedef struct {
    void *handle;     /* NULL for a kernel that does not fit. */
    int per_unit;     /* How many of its workgroups a unit holds at once, if it has no clusters. */
    int64_t resident; /* How many the whole device holds, in whole clusters. */
} Function;

typedef struct {
    void *handle;        /* NULL for a program that serves no entry here. */
    Function *functions; /* One for each kernel. */
} Module;

typedef struct {
    const char *targets;
    const Vendor *const *vendors;
    int vendor_count;
    const Program *const *programs;
    int program_count;
    const Entry *const *entries;
    int entry_count;
} Export;

/* A handle. Nothing changes it between opening and closing. */
typedef struct {
    const Export *contents;
    const Vendor *vendor;
    void *driver; /* The vendor's own record: its library's functions, and a context. */
    int ordinal, units;
    char target[32];              /* Its architecture, whether or not kcc has such a target. */
    int capability, shared_bytes; /* As in 86 for 8.6; and a block's limit. Both are 0 on AMD. */
    const char *best_name;      /* Of the export's. */
    Module *modules;              /* One for each program. */
} Device;

/* The part of a device that a stream's work is confined to: on NVIDIA, a green context. */
typedef struct {
    void *stream;
    int units; /* 0 if the stream has the whole device. */
} Partition;

/* A tensor map with its expressions evaluated. */
typedef struct {
    const TensorMap *map;
    int64_t address;
    bool fetches_ahead;
    uint64_t extents[MAX_MAP_RANK], strides_bytes[MAX_MAP_RANK];
    uint32_t box[MAX_MAP_RANK];
} TiledView;

struct Vendor {
    size_t driver_bytes;
    /* Fills in `driver`, and what is known of the device. */
    kcc_status (*connect)(Device *, kcc_error *);
    /* Keeps the device's context alive until `release`. Both are NULL where it has none. */
    kcc_status (*retain)(Device *, kcc_error *);
    void (*release)(Device *);
    /* Makes this the thread's device. `leave` restores the one that it had. */
    kcc_status (*enter)(const Device *, int *previous, kcc_error *);
    /* The same for a launch, where devices can be divided. It fills in the stream's `units`. */
    kcc_status (*enter_partition)(const Device *, Partition *, int *previous, kcc_error *);
    void (*leave)(const Device *, int previous);

    /* The rest need the device to be current. */
    kcc_status (*exchange_capture_mode)(const Device *, int *mode, kcc_error *);
    kcc_status (*load)(const Device *, const Program *, void **module, kcc_error *);
    void (*unload)(const Device *, void *module);
    /* Adds to the message of a failed load. It may be NULL. */
    void (*explain)(const Device *, const Program *, kcc_error *);
    kcc_status (*find)(const Device *, void *module, const Kernel *, Function *, kcc_error *);
    kcc_status (*count_resident)(const Device *, const Partition *, const Kernel *,
                                 const Function *, int64_t *resident, kcc_error *);
    kcc_status (*encode)(const Device *, const TiledView *, void *map, kcc_error *);
    kcc_status (*launch)(const Device *, const Kernel *, void *function, const unsigned *grid,
                         void **arguments, void *stream, kcc_error *);
};

/* A vendor lists its functions as F(result, name, parameters), for these to expand. */
#define DECLARE(result, name, parameters) result(*name) parameters;
#define RESOLVE(result, name, parameters) TRY(resolve(library, #name, &driver->name, error));
#define RESOLVE_IF_THERE(result, name, parameters) resolve(library, #name, &driver->name, NULL);

/* `function` points to a function pointer, to which ISO C cannot convert what dlsym returns. */
static kcc_status resolve(void *library, const char *name, void *function, kcc_error *error) {
    void *found = dlsym(library, name);
    memcpy(function, &found, sizeof found);
    if (found) return KCC_OK;
    return fail(error, KCC_ERROR_NO_DRIVER, "the driver is too old: it has no %s", name);
}

static kcc_status driver_failed(kcc_error *error, const char *call, const char *name, int status) {
    fail(error, KCC_ERROR_DRIVER, "%s failed with %s (%d)", call, name ? name : "an unknown error",
         status);
    if (error) error->driver_status = status;
    return KCC_ERROR_DRIVER;
}
