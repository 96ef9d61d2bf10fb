/* From a call's variables to a route, and from a route to grids, argument bytes and launches. */

typedef struct {
    const Tensor *tensors; /* In the order of the program's rules. */
    void *workspace;
    size_t workspace_bytes;
    void *stream;
} Given;

/* Where a call runs. */
typedef struct {
    const Device *device;
    const Function *functions;
    Partition partition;
    kcc_status status; /* Of asking the driver what fits the partition. */
    bool has_misfit;   /* Some kernel does not. */
} Place;

/* The launches of a route. All are made ready first, so a refusal comes before any is queued. */
typedef struct {
    unsigned grids[MAX_LAUNCHES][3];
    void *arguments[MAX_ARGUMENTS]; /* Each points to a scalar or a map. */
    int64_t scalars[MAX_ARGUMENTS];
    unsigned char maps[(MAX_MAPS + 1) * TENSOR_MAP_BYTES]; /* With room to align them. */
    int argument_count, map_count;
} Packed;

static const TensorRule workspace_rule = {
    "workspace", 1, {0}, 1, 16, true, false, false, false, false, NONE, {KCC_DTYPE_DEFAULT}, 0};

static kcc_status begin(Call *call, Place *place, const Device *device, const Entry *entry,
                        kcc_error *error) {
    memset(call, 0, sizeof *call);
    memset(place, 0, sizeof *place);
    place->device = device;
    call->error = error;
    if (!device) {
        fail(error, KCC_ERROR_ARGUMENT, "handle is NULL");
        return KCC_ERROR_ARGUMENT;
    }
    call->scope.units = device->units;
    const int number = best_program(device, entry);
    if (number == NONE || !device->modules[number].functions) {
        refuse_entry(device, entry, error);
        return KCC_ERROR_TARGET;
    }
    call->program = device->contents->programs[number];
    place->functions = device->modules[number].functions;
    return KCC_OK;
}

static int64_t resident_of(Call *call, Place *place, int kernel) {
    const Function *function = &place->functions[kernel];
    int64_t resident = 0;
    if (!place->partition.units || !function->handle) return function->resident;
    if (place->status == KCC_OK)
        place->status = place->device->vendor->count_resident(
            place->device, &place->partition, &call->program->kernels[kernel], function, &resident,
            call->error);
    if (resident == 0) place->has_misfit = true;
    return resident;
}

/* Why the route cannot serve the call, or NULL. It leaves the route's `resident` in the scope. */
static const char *refusal(Call *call, const Route *route, Place *place, bool knows_only_sizes) {
    call->scope.resident = resident_of(call, place, route->launches[route->matmul].kernel);
    for (int i = 0; i < route->launch_count; i++)
        if (i == route->matmul ? !call->scope.resident
                               : !resident_of(call, place, route->launches[i].kernel))
            return "the kernel must fit on the device";
    for (int i = 0; i < route->requirement_count; i++) {
        const Requirement *requirement = &route->requirements[i];
        if (knows_only_sizes && !requirement->needs_only_sizes) continue;
        if (!evaluate(call, requirement->holds)) return requirement->message;
    }
    return NULL;
}

static void say_refusals(Call *call, Place *place) {
    const Route *routes = call->program->routes;
    for (int i = 0; i < call->program->route_count; i++) {
        const char *reason = refusal(call, &routes[i], place, false);
        for (int j = 0; reason && j < i; j++) {
            const char *earlier = refusal(call, &routes[j], place, false);
            if (earlier && strcmp(reason, earlier) == 0) reason = NULL;
        }
        if (reason) say(call->error, "%s%s", i ? "; or " : "", reason);
    }
    if (place->has_misfit)
        say(call->error,
            ". The stream's green context has %d SMs, which cannot hold its cluster; give the "
            "context more, or compile again with a [schedule] that forces no cluster",
            place->partition.units);
}

/* The first cheapest route that can serve the call, or NULL. In C, weighing them all is quick, so
 * the manifest's `wins` are left out. */
static const Route *choose_route(Call *call, Place *place, bool has_workspace) {
    const Route *chosen = NULL;
    int64_t lowest = 0, resident = 0;
    for (int i = 0; i < call->program->route_count; i++) {
        const Route *route = &call->program->routes[i];
        if (refusal(call, route, place, false)) continue;
        if (!has_workspace && evaluate(call, route->workspace_bytes) > 0) continue;
        const int64_t cost = evaluate(call, route->cost);
        if (!chosen || cost < lowest) chosen = route, lowest = cost, resident = call->scope.resident;
    }
    call->scope.resident = resident;
    return chosen;
}

static kcc_status check_workspace(Call *call, const Route *route, const Given *given) {
    const int64_t needed_bytes = evaluate(call, route->workspace_bytes);
    const size_t size_bytes = given->workspace ? given->workspace_bytes : 0;
    TRY(check_arithmetic(call));
    if (needed_bytes <= 0) return KCC_OK;
    if (size_bytes < (size_t)needed_bytes)
        return fail(call->error, KCC_ERROR_WORKSPACE,
                    "workspace has %zu bytes, and this call needs %" PRId64
                    "; the entry's workspace_bytes function gives a size that is enough",
                    size_bytes, needed_bytes);
    call->scope.workspace_address = read_address(call, given->workspace);
    Rows *rows = add_footprint(call, &workspace_rule, call->scope.workspace_address,
                               workspace_rule.alignment_bytes);
    rows->span_bytes = rows->row_bytes =
        size_bytes > MAX_SPAN_BYTES ? overflow(&call->scope) : (int64_t)size_bytes;
    return check_addresses(call);
}

static kcc_status pack_grid(Call *call, const Launch *launch, unsigned *grid) {
    int64_t extents[3];
    for (int axis = 0; axis < 3; axis++) extents[axis] = evaluate(call, launch->grid[axis]);
    TRY(check_arithmetic(call));
    for (int axis = 0; axis < 3; axis++) {
        grid[axis] = (unsigned)extents[axis];
        if (1 <= extents[axis] && extents[axis] <= INT32_MAX) continue;
        fail(call->error, KCC_ERROR_ARGUMENT, "this call needs a grid of ");
        say_list(call->error, extents, 3);
        say(call->error, "; each must be from 1 to %" PRId32, INT32_MAX);
        return KCC_ERROR_ARGUMENT;
    }
    return KCC_OK;
}

/* The host is little-endian, so the driver finds a narrow scalar at the start of a wide one. */
static kcc_status pack_scalar(Call *call, const Argument *argument, Packed *packed) {
    const int64_t value = evaluate(call, argument->value);
    TRY(check_arithmetic(call));
    if (argument->size_bytes < 8) {
        const int64_t limit = INT64_C(1) << 8 * argument->size_bytes;
        if (value < -limit / 2 || value >= limit)
            return fail(call->error, KCC_ERROR_ARGUMENT,
                        "a kernel's argument is %" PRId64 "; it must fit %d bytes", value,
                        argument->size_bytes);
    }
    packed->scalars[packed->argument_count] = value;
    packed->arguments[packed->argument_count] = &packed->scalars[packed->argument_count];
    return KCC_OK;
}

static kcc_status pack_map(Call *call, const Device *device, const TensorMap *map, Packed *packed) {
    unsigned char *first = packed->maps + -(uintptr_t)packed->maps % TENSOR_MAP_BYTES;
    unsigned char *encoded = first + TENSOR_MAP_BYTES * packed->map_count++;
    packed->arguments[packed->argument_count] = memset(encoded, 0, TENSOR_MAP_BYTES);
    if (!evaluate(call, map->when)) return check_arithmetic(call);
    TiledView view = {map, evaluate(call, map->address), false, {0}, {0}, {0}};
    view.fetches_ahead = evaluate(call, map->fetches_ahead) != 0;
    for (int axis = 0; axis < map->rank; axis++) {
        view.extents[axis] = (uint64_t)evaluate(call, map->extents[axis]);
        view.box[axis] = (uint32_t)evaluate(call, map->box[axis]);
    }
    for (int axis = 0; axis < map->rank - 1; axis++)
        view.strides_bytes[axis] = (uint64_t)evaluate(call, map->strides_bytes[axis]);
    TRY(check_arithmetic(call));
    return device->vendor->encode(device, &view, encoded, call->error);
}

static kcc_status run_route(Call *call, const Device *device, const Route *route,
                            const Function *functions, void *stream) {
    Packed packed;
    packed.argument_count = packed.map_count = 0;
    for (int i = 0; i < route->launch_count; i++) {
        const Launch *launch = &route->launches[i];
        TRY(pack_grid(call, launch, packed.grids[i]));
        for (int j = 0; j < launch->argument_count; j++, packed.argument_count++) {
            const Argument *argument = &launch->arguments[j];
            TRY(argument->map ? pack_map(call, device, argument->map, &packed)
                              : pack_scalar(call, argument, &packed));
        }
    }
    void **arguments = packed.arguments;
    for (int i = 0; i < route->launch_count; i++) {
        const Launch *launch = &route->launches[i];
        TRY(device->vendor->launch(device, &call->program->kernels[launch->kernel],
                                   functions[launch->kernel].handle, packed.grids[i], arguments,
                                   stream, call->error));
        arguments += launch->argument_count;
    }
    return KCC_OK;
}

static kcc_status choose_and_run(Call *call, Place *place, const Entry *entry, const Given *given) {
    if (place->partition.units) call->scope.units = place->partition.units;
    const Route *route = choose_route(call, place, given->workspace != NULL);
    /* If every route needs a workspace, the refusal says how large. */
    if (!route && !given->workspace) route = choose_route(call, place, true);
    TRY(place->status);
    TRY(check_arithmetic(call));
    if (!route) {
        fail(call->error, KCC_ERROR_ARGUMENT, "no kernel of %s can serve this call: ", entry->name);
        say_refusals(call, place);
        say_shortfall(place->device, entry, call->program, ". Some kernels are too large: ",
                      call->error);
        return KCC_ERROR_ARGUMENT;
    }
    TRY(check_workspace(call, route, given));
    return run_route(call, place->device, route, place->functions, given->stream);
}

static kcc_status serve(const Device *device, const Entry *entry, const Given *given,
                        kcc_error *error) {
    Call call;
    Place place;
    int previous = NONE;
    TRY(begin(&call, &place, device, entry, error));
    TRY(check_call(&call, given->tensors));
    if (call.is_empty) return KCC_OK;
    const Vendor *vendor = device->vendor;
    place.partition.stream = given->stream;
    TRY(vendor->enter_partition ? vendor->enter_partition(device, &place.partition, &previous, error)
                                : vendor->enter(device, &previous, error));
    const kcc_status status = choose_and_run(&call, &place, entry, given);
    vendor->leave(device, previous);
    return status;
}

/* The most that any route needs, of those that these sizes alone do not rule out. */
static kcc_status size_workspace(const Device *device, const Entry *entry, int64_t m, int64_t n,
                                 int64_t k, size_t *bytes, kcc_error *error) {
    Call call;
    Place place;
    int64_t largest = 0;
    if (!bytes) return fail(error, KCC_ERROR_ARGUMENT, "bytes is NULL");
    *bytes = 0;
    TRY(begin(&call, &place, device, entry, error));
    for (int i = 0; i < call.program->size_count; i++) {
        const Size *size = &call.program->sizes[i];
        const int64_t value = !strcmp(size->name, "m")   ? m
                              : !strcmp(size->name, "n") ? n
                              : !strcmp(size->name, "k") ? k
                                                         : size->maximum;
        if (value) TRY(check_size(&call, size, value, NONE));
        else call.is_empty = true;
        call.scope.size[i] = value;
    }
    for (int i = 0; !call.is_empty && i < call.program->route_count; i++) {
        const Route *route = &call.program->routes[i];
        if (!refusal(&call, route, &place, true))
            largest = op_max(&call.scope, largest, evaluate(&call, route->workspace_bytes));
    }
    TRY(check_arithmetic(&call));
    *bytes = (size_t)largest;
    return KCC_OK;
}
