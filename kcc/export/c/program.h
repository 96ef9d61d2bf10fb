/* A program is one artifact: its image, its manifest as tables, and its expressions as C. */

/* These size what a call keeps on its stack. `kcc export` reads them, and refuses to pass them. */
enum { MAX_SIZES = 8, MAX_TENSORS = 40, MAX_DTYPES = 5, MAX_MAP_RANK = 5 };
enum { MAX_LAUNCHES = 8, MAX_ARGUMENTS = 256, MAX_MAPS = 16 }; /* Of a route, in all. */

enum { NONE = -1 };

typedef struct {
    int64_t address, shape[KCC_MAX_RANK], stride[KCC_MAX_RANK], dtype, element_bytes;
} TensorVariables;

/* The variables of one call. */
typedef struct {
    TensorVariables tensor[MAX_TENSORS];
    int64_t size[MAX_SIZES], units, resident, workspace_address;
    bool overflowed; /* Some result did not fit, or had no value. None since can be trusted. */
} Scope;

typedef int Expression; /* A case of the program's `evaluate`. */

typedef struct {
    const char *name;
    Expression value;
    int64_t minimum, maximum, multiple;
    int origin; /* The tensor that it is read off, or NONE. */
} Size;

typedef struct {
    const char *name;
    int rank;
    Expression shape[KCC_MAX_RANK];
    int64_t element_bytes, alignment_bytes;
    bool written, optional, packed, strided, squeezes;
    int may_be; /* A tensor, or NONE. */
    kcc_dtype dtypes[MAX_DTYPES]; /* That a call may name. `element_bytes` is the first's. */
    int dtype_count;
} TensorRule;

typedef struct {
    const char *symbol;
    int threads, cluster_size, dynamic_shared_bytes;
    bool starts_early;
    int64_t shared_bytes; /* With the static part. */
} Kernel;

typedef struct {
    Expression when, address, fetches_ahead;
    int data_type, swizzle; /* As the driver numbers them. */
    int element_bits, rank;
    Expression extents[MAX_MAP_RANK], strides_bytes[MAX_MAP_RANK - 1], box[MAX_MAP_RANK];
} TensorMap;

typedef struct {
    const TensorMap *map; /* NULL for a scalar. */
    int size_bytes;
    Expression value;
} Argument;

typedef struct {
    int kernel;
    Expression grid[3];
    const Argument *arguments;
    int argument_count;
} Launch;

typedef struct {
    Expression holds;
    bool needs_only_sizes;
    const char *message;
} Requirement;

typedef struct {
    Expression cost, workspace_bytes;
    const Requirement *requirements;
    int requirement_count;
    const Launch *launches;
    int launch_count;
    int matmul; /* The launch whose kernel `resident` counts. An expert layer's first matmul. */
} Route;

typedef struct {
    const char *target;
    int least_capability; /* As in 86 for 8.6, if later minor versions run it too; or 0. */
    int ptxas_version;    /* As in 13000 for 13.0, or 0. */
    const uint64_t *image;
    int64_t (*evaluate)(Scope *, Expression);
    const Size *sizes;
    int size_count;
    const TensorRule *tensors;
    int tensor_count;
    const Kernel *kernels;
    int kernel_count;
    const Route *routes;
    int route_count;
} Program;

typedef struct {
    const char *name;
    const int *programs; /* One for each of its targets. */
    int program_count;
} Entry;

/* The operators. Each has a result for all operands, and rounds down as Python's does. */

#define OPERATOR(name) \
    __attribute__((unused)) static int64_t name(Scope *s, int64_t left, int64_t right)

static int64_t overflow(Scope *s) {
    s->overflowed = true;
    return 0;
}

OPERATOR(op_add) { return __builtin_add_overflow(left, right, &left) ? overflow(s) : left; }
OPERATOR(op_sub) { return __builtin_sub_overflow(left, right, &left) ? overflow(s) : left; }
OPERATOR(op_mul) { return __builtin_mul_overflow(left, right, &left) ? overflow(s) : left; }
OPERATOR(op_min) { return (void)s, left < right ? left : right; }
OPERATOR(op_max) { return (void)s, left > right ? left : right; }
OPERATOR(op_eq) { return (void)s, left == right; }
OPERATOR(op_le) { return (void)s, left <= right; }

OPERATOR(op_div) {
    if (right == 0 || (left == INT64_MIN && right == -1)) return overflow(s);
    return left / right - (left % right != 0 && (left < 0) != (right < 0));
}

OPERATOR(op_mod) { return op_sub(s, left, op_mul(s, op_div(s, left, right), right)); }
OPERATOR(op_ceil_div) { return op_div(s, op_add(s, left, op_sub(s, right, 1)), right); }

OPERATOR(op_blend) {
    const int64_t low = op_min(s, left, right), high = op_max(s, left, right);
    const int64_t ratio = op_div(s, op_mul(s, low, 256), op_add(s, high, 1));
    const int64_t cube = op_div(s, op_mul(s, op_mul(s, ratio, ratio), ratio), 65536);
    return op_add(s, high, op_div(s, op_mul(s, low, cube), 6 * 256));
}
